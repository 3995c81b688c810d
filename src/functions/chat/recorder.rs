//! Has a template report, as it runs, what it writes for each message and inside `generation` tags.

use std::io;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use minijinja::value::{Object, ObjectRepr};
use minijinja::{Error, State, Value};
use parking_lot::Mutex;
use regex::{Captures, Regex};

use super::python::Dict;

/// The variable that holds the [`Recorder`].
pub(super) const RECORDER: &str = "__recorder";
/// The filter that a `generation` block becomes.
pub(super) const GENERATION: &str = "__generation";

/// `source` with calls of the recorder around each loop and `generation` block, and whether it has
/// any such block. What the template writes stays the same, and so do its line numbers.
pub(super) fn instrument(source: &str) -> (String, bool) {
    // Comments, raw text and expressions are matched only to be passed over.
    static TAGS: LazyLock<Regex> = LazyLock::new(|| {
        let code = r#"(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^'"])*?"#;
        let passed = [r"\{#.*?#\}", r"\{%[-+]?\s*raw\b.*?endraw", &format!(r"\{{\{{{code}\}}\}}")];
        let tag = format!(r"(\{{%[-+]?)\s*(\w+)\s*(\w*){code}([-+]?%\}})");
        Regex::new(&format!("(?s){}|{tag}", passed.join("|"))).expect("the pattern is fixed")
    });
    let mut has_blocks = false;
    let source = TAGS.replace_all(source, |tag: &Captures| {
        let part = |at| tag.get(at).map_or("", |part| part.as_str());
        let (open, variable, close) = (part(1), part(3), part(4));
        let inside = &tag[0][open.len()..tag[0].len() - close.len()];
        let call = |call: &str| format!(" set __ = {RECORDER}.{call} ");
        let tags = match part(2) {
            "for" => vec![call("enter()"), inside.into(), call(&format!("next({variable})"))],
            "endfor" => vec![inside.into(), call("leave()")],
            // As in transformers, what a block sets stays inside it.
            "generation" => vec![" with ".into(), format!(" filter {GENERATION}({RECORDER}) ")],
            "endgeneration" => vec![" endfilter ".into(), " endwith ".into()],
            _ => vec![inside.into()],
        };
        has_blocks |= part(2) == "generation";
        format!("{open}{}{close}", tags.join("%}{%"))
    });
    (source.into_owned(), has_blocks)
}

#[derive(Debug, Default)]
pub(super) struct Recorder(Mutex<Recording>);

#[derive(Debug, Default)]
struct Recording {
    text: Vec<u8>,
    /// For each open loop that is at a message: which, and where its text began.
    loops: Vec<Option<(usize, usize)>>,
    turns: Vec<Range<usize>>,
    /// What each `generation` block gave, and how much had been written by then.
    blocks: Vec<(usize, String)>,
}

/// A template's text. Ranges are of its bytes.
pub(super) struct Rendered {
    pub text: String,
    turns: Vec<Range<usize>>,
    blocks: Vec<(usize, String)>,
}

impl Recorder {
    /// The filter [`GENERATION`].
    pub fn block(text: String, recorder: Value) -> String {
        if let Some(Self(log)) = recorder.downcast_object_ref() {
            let mut log = log.lock();
            let written = log.text.len();
            log.blocks.push((written, text.clone()));
        }
        text
    }

    pub fn finish(&self) -> Rendered {
        let Recording { text, turns, blocks, .. } = std::mem::take(&mut *self.0.lock());
        Rendered { text: String::from_utf8_lossy(&text).into_owned(), turns, blocks }
    }
}

impl Object for Recorder {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call_method(
        self: &Arc<Self>,
        _: &State,
        name: &str,
        item: &[Value],
    ) -> Result<Value, Error> {
        let mut log = self.0.lock();
        let written = log.text.len();
        if name != "enter"
            && let Some((message, start)) = log.loops.pop().flatten()
        {
            let count = log.turns.len().max(message + 1);
            log.turns.resize(count, 0..0);
            // Other loops only look the messages over.
            if written - start > log.turns[message].len() {
                log.turns[message] = start..written;
            }
        }
        if name != "leave" {
            let message = item.first().and_then(|item| item.downcast_object_ref::<Dict>()?.message);
            log.loops.push(message.map(|message| (message, written)));
        }
        Ok(Value::UNDEFINED)
    }
}

impl io::Write for &Recorder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().text.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Rendered {
    /// What a loop over the messages wrote for this one, if it wrote anything.
    pub fn turn(&self, message: usize) -> Option<Range<usize>> {
        self.turns.get(message).filter(|turn| !turn.is_empty()).cloned()
    }

    /// Where the last such turn before `message` ends.
    pub fn end_before(&self, message: usize) -> Option<usize> {
        (0..message).filter_map(|earlier| Some(self.turn(earlier)?.end)).max()
    }

    /// Where the `generation` blocks are, or `None` if the template went on to change one.
    pub fn blocks(&self) -> Option<Vec<Range<usize>>> {
        let mut last = (0, 0);
        let place = |(written, block): &(usize, String)| {
            // Inside a macro, a block is written later than it is made, and after those before it.
            let from = if last.0 == *written { last.1 } else { *written };
            let find = |from: usize| Some(from + self.text.get(from..)?.find(block.as_str())?);
            let start = find(from).or_else(|| find(*written))?;
            last = (*written, start + block.len());
            Some(start..last.1)
        };
        self.blocks.iter().map(place).collect()
    }
}
