//! A conversation's text, and the bytes of it that are trained on.

use std::ops::Range;

use minijinja::Value;

use super::conversation::{Conversation, Message};
use super::recorder::Rendered;
use super::template::{ChatTemplate, CompiledTemplate, NAME};
use crate::error::{Error, Result};

const ASSISTANT: &str = "assistant";

pub(crate) enum TrainOn {
    All,
    /// The assistant's last turn.
    Last,
    Role(String),
}

impl TrainOn {
    pub fn role(&self) -> &str {
        match self {
            Self::Role(role) => role,
            Self::All | Self::Last => ASSISTANT,
        }
    }
}

pub(crate) struct Chat<'a> {
    template: &'a CompiledTemplate,
    conversation: &'a Conversation,
    /// The messages as the template takes them.
    messages: Vec<Value>,
    whole: Rendered,
}

/// The bytes of one message.
struct Turn {
    own: Range<usize>,
    /// Other messages that the template writes inside it.
    hole: Range<usize>,
}

impl From<Range<usize>> for Turn {
    fn from(own: Range<usize>) -> Self {
        Self { hole: own.end..own.end, own }
    }
}

impl Turn {
    fn spans(self) -> impl Iterator<Item = Range<usize>> {
        [self.own.start..self.hole.start, self.hole.end..self.own.end]
            .into_iter()
            .filter(|span| !span.is_empty())
    }
}

/// Text that no template writes by itself, to stand for the content of a message.
fn mark(message: usize) -> String {
    format!("qzj{message}jzq")
}

impl<'a> Chat<'a> {
    /// The template gets the messages as they are, unless it can only take text for content.
    pub fn render(
        template: &'a ChatTemplate,
        conversation: &'a Conversation,
        prompt: bool,
    ) -> Result<Self> {
        let template = template.for_conversation(conversation)?;
        let render = |as_text: &dyn Fn(usize) -> bool| {
            let content = |at: usize, message: &Message| match as_text(at) {
                true => message.text().ok_or_else(|| not_text(template, conversation, at)),
                false => Ok(message.content.clone()),
            };
            let messages = conversation.messages.iter().enumerate();
            let messages =
                messages.map(|(at, message)| Ok(message.with_content(content(at, message)?)));
            let messages = messages.collect::<Result<Vec<_>>>()?;
            let whole = template.render(conversation, &messages, prompt)?;
            Ok(Self { template, conversation, messages, whole })
        };
        let lost = lost_parts(template, conversation);
        render(&|at| lost[at]).or_else(|_: Error| render(&|_| true))
    }

    pub fn text(&self) -> &str {
        &self.whole.text
    }

    /// `None` if `train_on` finds no turn, whatever the weights.
    pub fn trained(&self, train_on: &TrainOn) -> Result<Option<Vec<Range<usize>>>> {
        let (messages, role) = (&self.conversation.messages, train_on.role());
        if let TrainOn::All = train_on {
            let (mut spans, mut start) = (Vec::new(), 0);
            for at in (0..messages.len()).filter(|&at| messages[at].is_ignored) {
                for span in self.turn(at, false)?.spans() {
                    spans.push(std::mem::replace(&mut start, span.end)..span.start);
                }
            }
            spans.push(start..self.text().len());
            spans.retain(|span| !span.is_empty());
            return Ok(Some(spans));
        }
        let own: Vec<_> = (0..messages.len()).filter(|&at| messages[at].role == role).collect();
        let is_trained = |at: &usize| {
            !messages[*at].is_ignored
                && (own.last() == Some(at) || !matches!(train_on, TrainOn::Last))
        };
        let turn = |&at: &usize| self.turn(at, role == ASSISTANT);
        if !self.template.has_blocks || role != ASSISTANT {
            let turns =
                own.iter().filter(|at| is_trained(at)).map(turn).collect::<Result<Vec<_>>>()?;
            return Ok((!own.is_empty()).then(|| turns.into_iter().flat_map(Turn::spans).collect()));
        }
        let mut blocks = self.whole.blocks().ok_or_else(|| {
            Error::data(format!("{NAME} changes the text of a generation block after it ends"))
                .with_help("move the tags to where the text is written out")
        })?;
        if blocks.is_empty() {
            return Ok(None);
        }
        if !own.iter().all(is_trained) {
            let turns = own.iter().map(turn).collect::<Result<Vec<_>>>()?;
            blocks.retain(|block| {
                let owner = turns.iter().position(|turn| block.start < turn.own.end);
                is_trained(&own[owner.unwrap_or(own.len() - 1)])
            });
        }
        Ok(Some(blocks))
    }

    fn first(&self, count: usize, prompt: bool) -> Result<Rendered> {
        self.template.render(self.conversation, &self.messages[..count], prompt)
    }

    /// The bytes of a message, through whatever closes it. With `prompted`, they start where the
    /// generation prompt for it would end.
    fn turn(&self, at: usize, prompted: bool) -> Result<Turn> {
        let Some(own) = self.whole.turn(at) else {
            return self.appended(at, prompted).map(Turn::from);
        };
        let start = if prompted { self.prompt_end(at, &own) } else { own.start };
        let alone = self.first(at + 1, false).ok();
        let Some((as_last, alone)) = alone.as_ref().and_then(|it| Some((it.turn(at)?, &it.text)))
        else {
            return Ok((start..own.end).into());
        };
        let (text, as_last, closing) =
            (self.text(), &alone[as_last.clone()], &alone[as_last.end..]);
        if let Some(next) = self.next_inside(at) {
            let before = text.get(own.start..next).unwrap_or(&text[own.clone()]);
            let end = own.start + shared(as_last, before).max(end_of_tail(as_last, before));
            let content = self.conversation.messages[at].text().unwrap_or_default().to_string();
            let is_late = !text[start.min(end)..end].contains(content.trim());
            let late = text[end..own.end].rfind(content.trim()).filter(|_| is_late);
            return Ok(Turn {
                own: start..own.end,
                hole: end..late.map_or(own.end, |at| end + at),
            });
        }
        let end = if as_last.len() < own.len() && text[own.clone()].starts_with(as_last) {
            // More comes only when something follows. It closes the turn if it comes before the
            // prompt too, and otherwise it opens the next.
            let prompted = self.first(at + 1, true).ok().filter(|_| at + 1 < self.messages.len());
            let prompted = prompted
                .and_then(|it| Some(shared(&it.text[it.turn(at)?.start..], &text[own.clone()])));
            own.start + prompted.unwrap_or(0).max(as_last.len())
        } else {
            // A turn may be closed after the loop, where some templates also prompt unasked.
            let closing = closing.strip_suffix(&text[own.start..start]).unwrap_or(closing);
            own.end + if text[own.end..].starts_with(closing) { closing.len() } else { 0 }
        };
        Ok((start.min(end)..end).into())
    }

    /// Where, in the text of message `at`, the generation prompt for it ends.
    fn prompt_end(&self, at: usize, own: &Range<usize>) -> usize {
        let (text, from) = (self.text(), self.whole.end_before(at).unwrap_or(own.start));
        let after = |count: usize| {
            let before = self.first(count, true).ok()?;
            if count == at && text.starts_with(&before.text) {
                return Some(before.text.len());
            }
            // The prompt is written after the loop, or in its last round.
            let starts =
                [before.end_before(count), self.first(count, false).ok()?.end_before(count)];
            let prompts = starts.into_iter().flatten().filter_map(|start| before.text.get(start..));
            prompts.map(|prompt| from + shared(prompt, &text[from..])).max()
        };
        // Many templates cannot write a conversation with no messages, or with none from the user.
        let end =
            Some(at).filter(|&at| at > 0).and_then(after).or_else(|| after(self.messages.len()));
        end.unwrap_or(0).clamp(own.start, own.end)
    }

    /// Where the next message's content is, if the template writes it inside this one, as some do
    /// with a tool's result.
    fn next_inside(&self, at: usize) -> Option<usize> {
        let next = self.conversation.messages.get(at + 1);
        let next = next.filter(|_| self.whole.turn(at + 1).is_none())?;
        let mut messages = self.messages.clone();
        messages[at + 1] = next.with_content(mark(at + 1).into());
        let marked = self.template.render(self.conversation, &messages, false).ok()?;
        let within = marked.text[marked.turn(at)?].find(&mark(at + 1))?;
        self.whole.turn(at).map(|own| own.end.min(own.start + within))
    }

    /// As [`Self::turn`], where no loop shows it: what the message adds to those before it.
    fn appended(&self, at: usize, prompted: bool) -> Result<Range<usize>> {
        let end = |count, prompt| Ok(shared(&self.first(count, prompt)?.text, self.text()));
        let start =
            end(at, prompted).or_else(|error: Error| if at == 0 { Ok(0) } else { Err(error) })?;
        let (turn, message) = (start..end(at + 1, false)?, &self.conversation.messages[at]);
        let content = message.text().unwrap_or_default().to_string();
        match self.text().get(turn.clone()).is_some_and(|turn| turn.contains(content.trim())) {
            true => Ok(turn),
            false => Err(Error::data(format!(
                "{NAME} rewrites message {} or leaves it out, so its tokens cannot be told apart",
                at + 1
            ))
            .with_help(
                "mark the assistant's text with {% generation %} tags, or train_on => 'all'",
            )),
        }
    }
}

/// The bytes with which both texts start, less the start of a marker in which they then differ.
fn shared(part: &str, whole: &str) -> usize {
    let same = part.bytes().zip(whole.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
    let same = &part[..part.floor_char_boundary(same)];
    let word = same.rsplit(|letter: char| letter == '>' || letter.is_whitespace()).next();
    let open = word.and_then(|word| Some(word.len() - word.rfind('<')?));
    same.len() - open.filter(|_| same.len() < part.len()).unwrap_or(0)
}

/// Where in `whole` the longest tail of `part` that it holds ends.
fn end_of_tail(part: &str, whole: &str) -> usize {
    let starts: Vec<_> = part.char_indices().map(|(start, _)| start).collect();
    let start = starts.get(starts.partition_point(|&start| !whole.contains(&part[start..])));
    start.and_then(|&start| Some(whole.rfind(&part[start..])? + part.len() - start)).unwrap_or(0)
}

/// For each message, whether its content is in parts that the template would drop, or would print
/// as a Python list.
fn lost_parts(template: &CompiledTemplate, conversation: &Conversation) -> Vec<bool> {
    let messages = conversation.messages.iter().enumerate();
    let marked: Vec<_> = messages.clone().map(|(at, message)| message.marked(&mark(at))).collect();
    let mut text = String::new();
    if marked.iter().any(Option::is_some) {
        let with = |(at, message): (usize, &Message)| {
            message.with_content(marked[at].clone().unwrap_or_else(|| message.content.clone()))
        };
        let probed =
            template.render(conversation, &Vec::from_iter(messages.clone().map(with)), false);
        text = probed.map(|rendered| rendered.text).unwrap_or_default();
    }
    let is_lost = |(at, message): (usize, &Message)| match marked[at] {
        Some(_) => !text.contains(&mark(at)) || text.contains(&format!("'{}'", mark(at))),
        None => message.has_parts() && message.content.len() == Some(0),
    };
    messages.map(is_lost).collect()
}

fn not_text(template: &CompiledTemplate, conversation: &Conversation, message: usize) -> Error {
    let problem = format!("message {} has content that is not text", message + 1);
    let as_written = conversation.messages.iter().map(|it| it.with_content(it.content.clone()));
    match template.render(conversation, &Vec::from_iter(as_written), false) {
        Err(error) => error.within(problem),
        Ok(_) => Error::data(format!("{problem}, and {NAME} takes only text"))
            .with_help("filter such rows out, or give a template that writes such parts"),
    }
}
