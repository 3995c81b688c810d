//! Hidden functions on JSON as text. With them a plan follows a value as its file spells it.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, ListBuilder, StringArray, StringBuilder};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::json::writer::{EncoderOptions, make_encoder};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::lists;
use crate::error::{Error, Result};
use crate::source::formats::json::{Parser, Token, read_whole};
use crate::value::Value;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum JsonText {
    /// The JSON of a value of any type.
    Of,
    /// The member at this path of an object, which may be given as bytes.
    At(Vec<String>),
    /// An array as a list of its items' JSON.
    Items,
    /// The reverse of that.
    Array,
    /// An object with these keys, and a value for each.
    Object(Vec<String>),
}

/// Arrow cannot tell a null field from one that a struct never had, so both are left out.
pub(super) fn encode(array: &ArrayRef) -> Result<StringArray> {
    let (field, options) = (lists::item(array.data_type().clone()), EncoderOptions::default());
    let (mut encoder, nulls) = (make_encoder(&field, array, &options)?, array.logical_nulls());
    let json = |row| {
        nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| {
            let mut bytes = Vec::new();
            encoder.encode(row, &mut bytes);
            String::from_utf8_lossy(&bytes).into_owned()
        })
    };
    Ok((0..array.len()).map(json).collect())
}

impl JsonText {
    pub fn call(self, arguments: Vec<Expr>) -> Expr {
        ScalarUDF::new_from_impl(self).call(arguments)
    }

    pub fn of_constant(value: &Value) -> String {
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        match value {
            Value::Null => "null".into(),
            Value::Text(text) => quoted(text),
            Value::List(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(Self::of_constant)).join(","))
            }
            Value::Struct(fields) => {
                let member = |(key, value): &(String, _)| {
                    format!("{}:{}", quoted(key), Self::of_constant(value))
                };
                format!("{{{}}}", Vec::from_iter(fields.iter().map(member)).join(","))
            }
            Value::Bool(_) | Value::Int(_) | Value::Float(_) => value.to_string(),
        }
    }

    fn run(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let first = &arguments[0];
        Ok(Arc::new(match self {
            Self::Of => encode(first)?,
            Self::At(path) => {
                let records = cast(first, &DataType::Binary)?;
                let records = records.as_binary::<i32>().iter();
                records
                    .map(|json| json.map_or(Ok(None), |json| at(json, path)))
                    .collect::<Result<_>>()?
            }
            Self::Items => return items(first.as_string()),
            Self::Array => {
                let array = |items: ArrayRef| {
                    let items = items.as_string::<i32>().iter().map(|item| item.unwrap_or("null"));
                    format!("[{}]", items.collect::<Vec<_>>().join(","))
                };
                first.as_list::<i32>().iter().map(|items| items.map(array)).collect()
            }
            Self::Object(keys) => {
                let object = |row| {
                    let members = keys.iter().zip(arguments).filter(|(_, it)| it.is_valid(row));
                    let members = members.map(|(key, values)| {
                        let key = serde_json::Value::from(key.as_str());
                        format!("{key}:{}", values.as_string::<i32>().value(row))
                    });
                    Some(format!("{{{}}}", members.collect::<Vec<_>>().join(",")))
                };
                (0..first.len()).map(object).collect()
            }
        }))
    }
}

fn at<'a>(json: &'a [u8], path: &[String]) -> Result<Option<&'a str>> {
    let Some((wanted, rest)) = path.split_first() else {
        let text = str::from_utf8(json).map_err(|_| {
            Error::data("a JSON string is not UTF-8").with_help("give read_json the encoding")
        })?;
        return Ok(Some(text.trim()).filter(|&text| text != "null"));
    };
    let mut found = None;
    read_whole(json, |parser| match parser.token()? {
        Token::Object => parser.members(|parser, key| {
            let value = parser.skip()?;
            if key == wanted.as_bytes() {
                found = Some(value);
            }
            Ok(())
        }),
        _ => parser.skip().map(drop),
    })?;
    found.map_or(Ok(None), |value| at(value, rest))
}

fn items(arrays: &StringArray) -> Result<ArrayRef> {
    let mut lists = ListBuilder::new(StringBuilder::new());
    for array in arrays {
        let mut append = |parser: &mut Parser| {
            let item = parser.skip()?;
            lists.values().append_option(str::from_utf8(item).ok().filter(|&item| item != "null"));
            Ok(())
        };
        if let Some(array) = array.filter(|array| array.starts_with('[')) {
            read_whole(array.as_bytes(), |parser| parser.items(&mut append))?;
        }
        lists.append(array.is_some());
    }
    Ok(Arc::new(lists.finish()))
}

impl ScalarUDFImpl for JsonText {
    fn name(&self) -> &str {
        match self {
            Self::Of => "json_of",
            Self::At(_) => "json_at",
            Self::Items => "json_items",
            Self::Array => "json_array",
            Self::Object(_) => "json_object",
        }
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> =
            LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
        &ANY
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(match self {
            Self::Items => DataType::List(lists::item(DataType::Utf8)),
            _ => DataType::Utf8,
        })
    }

    fn invoke_with_args(
        &self,
        call: ScalarFunctionArgs,
    ) -> datafusion::error::Result<ColumnarValue> {
        let arrays = call.args.into_iter().map(|value| value.into_array(call.number_rows));
        Ok(ColumnarValue::Array(self.run(&arrays.collect::<Result<Vec<_>, _>>()?)?))
    }
}
