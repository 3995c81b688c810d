//! The special tokens that a tokenizer puts around a text or a pair, and what fits between them.

use tokenizers::{Encoding, PostProcessor, PostProcessorWrapper, Token};

/// What comes next, with its type id.
pub(super) enum FrameItem {
    Special(u32),
    /// The first text, or the second.
    Text(usize),
}

pub(super) struct Frame(pub Vec<(FrameItem, u32)>);

impl Frame {
    /// Learns it from what `processor` does with `texts` stand-ins.
    pub fn of(
        processor: Option<&PostProcessorWrapper>,
        texts: usize,
        special: bool,
    ) -> tokenizers::Result<Self> {
        let stand_in =
            |text: u32| Encoding::from_tokens(vec![Token::new(!text, "x".into(), (0, 1))], text);
        let (first, second) = (stand_in(0), (texts > 1).then(|| stand_in(1)));
        let framed = match processor {
            Some(processor) => processor.process(first, second, special)?,
            None => Encoding::merge([first].into_iter().chain(second), false),
        };
        let piece = |&id: &u32| match !id as usize {
            text if text < texts => FrameItem::Text(text),
            _ => FrameItem::Special(id),
        };
        let types = framed.get_type_ids().iter().copied();
        Ok(Self(framed.get_ids().iter().map(piece).zip(types).collect()))
    }

    pub fn specials(&self) -> usize {
        self.0.iter().filter(|(piece, _)| matches!(piece, FrameItem::Special(_))).count()
    }

    /// Whether it starts with a special token, and whether it ends with one.
    pub fn ends(&self) -> [bool; 2] {
        [self.0.first(), self.0.last()].map(|end| matches!(end, Some((FrameItem::Special(_), _))))
    }
}

/// How much of two texts fits in `room`, by the tokenizers' rule "longest first".
pub(super) fn kept([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    if first + second <= room {
        return [first, second];
    }
    let shorter = first.min(second).min(room / 2);
    if first <= second { [shorter, room - shorter] } else { [room - shorter, shorter] }
}
