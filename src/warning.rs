//! The kinds of warning, by the names that `allow` takes.

macro_rules! warnings {
    ($($variant:ident $name:literal,)*) => {
        /// A kind of warning. `docs/warnings.md` says what each means.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Warning {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Warning {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];

            /// What `allow` and its messages call it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

warnings! {
    IntegerDivision "integer_division",
    Xor "xor",
    FixedDraw "fixed_draw",
    CachedTime "cached_time",
    HashedType "hashed_type",
    ColumnOrder "column_order",
    SharedState "shared_state",
    EarlierRevision "earlier_revision",
    NoLabels "no_labels",
    CutTokens "cut_tokens",
    CutSpecial "cut_special",
    RetypedJson "retyped_json",
    VocabCase "vocab_case",
    RepeatedRows "repeated_rows",
    HeldBatches "held_batches",
    TrainerArguments "trainer_arguments",
    DamagedCache "damaged_cache",
    SkippedFile "skipped_file",
    TableLog "table_log",
    Encoding "encoding",
    CsvRows "csv_rows",
    CsvValues "csv_values",
    JsonKinds "json_kinds",
    JsonKeys "json_keys",
    TimePrecision "time_precision",
    CsvHeader "csv_header",
    CsvSpaces "csv_spaces",
    ImageDepth "image_depth",
    NewerFiles "newer_files",
    LateStart "late_start",
    CacheSize "cache_size",
    BadRows "bad_rows",
    DatePattern "date_pattern",
    RequestRows "request_rows",
    ChangedType "changed_type",
}

/// What the settings `allow` and `strict` ask for.
#[derive(Debug, Default)]
pub(crate) struct Policy {
    pub allowed: Vec<Warning>,
    pub strict: bool,
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_every_warning() {
        let manual = include_str!("../docs/warnings.md");
        for warning in super::Warning::ALL {
            assert!(manual.contains(&format!("| `{}` |", warning.name())), "{warning:?}");
        }
    }
}
