//! Standard error: warnings and messages, and on a terminal a line of progress.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressStyle};
use sql_loader::{Builder, Loader, Monitor};

use crate::{Failure, guard, words};

const TICK: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Display {
    monitor: Monitor,
    line: ProgressBar,
    /// The epoch, the batches that it has given, and the step at which it ends, or 0 if unknown.
    place: Arc<[AtomicU64; 3]>,
}

impl Display {
    pub fn start(monitor: &Monitor) -> Self {
        let style = ProgressStyle::with_template("{spinner} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_spinner());
        let display = Self {
            monitor: monitor.clone(),
            line: ProgressBar::new_spinner().with_style(style),
            place: Arc::default(),
        };
        let ticker = display.clone();
        std::thread::spawn(move || ticker.tick_until_finished());
        display
    }

    /// Builds the loader, and holds the whole process to its limit from then on.
    pub fn build(&self, builder: Builder) -> Result<Loader, Failure> {
        let loader = builder
            .monitor(&self.monitor)
            .limit_whole_process(guard::enforce)
            .reclaim_with(crate::trim::trim_code)
            .build()?;
        self.show_warnings();
        Ok(loader)
    }

    pub fn set_place(&self, epoch: u64, step: u64, steps: Option<u64>) {
        self.place
            .iter()
            .zip([epoch, step, steps.unwrap_or(0)])
            .for_each(|(slot, value)| slot.store(value, Ordering::Relaxed));
    }

    pub fn say(&self, message: impl std::fmt::Display) {
        // Made first, so that it is one write, which the lines of other ranks cannot split.
        let text = format!("{message}\n");
        self.line.suspend(|| _ = std::io::stderr().write_all(text.as_bytes()));
    }

    pub fn finish(&self) {
        self.line.finish_and_clear();
        self.show_warnings();
    }

    fn show_warnings(&self) {
        self.line.suspend(|| {
            self.monitor
                .take_warnings()
                .iter()
                .for_each(|warning| _ = writeln!(std::io::stderr(), "warning: {warning}"));
        });
    }

    fn tick_until_finished(&self) {
        let mut last_stage = "";
        while !self.line.is_finished() {
            std::thread::sleep(TICK);
            self.show_warnings();
            let progress = self.monitor.progress();
            if self.line.is_hidden() {
                // A log has no line of progress, and a long wait there would look like a hang.
                if progress.stage.starts_with("waiting") && progress.stage != last_stage {
                    self.say(progress.stage);
                }
                last_stage = progress.stage;
            } else if !progress.stage.is_empty() && !self.line.is_finished() {
                self.line.set_message(self.describe(&progress));
                self.line.tick();
            }
        }
    }

    fn describe(&self, progress: &sql_loader::Progress) -> String {
        let [epoch, step, steps] = [0, 1, 2].map(|index| self.place[index].load(Ordering::Relaxed));
        let mut parts = vec![match (step, steps) {
            (0, _) => format!("{}, {:.0} s", progress.stage, progress.seconds),
            (_, 0) => format!("epoch {epoch}, batch {}", HumanCount(step)),
            _ => format!("epoch {epoch}, batch {} of {}", HumanCount(step), HumanCount(steps)),
        }];
        if progress.rows > 0 {
            let rate = progress.rows as f64 / progress.seconds.max(1e-3);
            parts.extend((step == 0).then(|| words::count(progress.rows, "row", "rows")));
            parts.push(format!("{} rows/s", HumanCount(rate as u64)));
        }
        if let Some(share) = progress.built_share {
            let left = progress.seconds_left.map(|it| HumanDuration(Duration::from_secs_f64(it)));
            let left = left.map(|left| format!(", about {left} left")).unwrap_or_default();
            let what = if step == 0 { "done" } else { "of the build done" };
            parts.push(format!("{:.0}% {what}{left}", (100.0 * share).floor()));
        }
        if let (Some(resident), Some(limit)) = (guard::resident_bytes(), guard::limit_bytes()) {
            parts.push(format!("memory {} of {} MiB", resident >> 20, limit >> 20));
        }
        parts.join(" · ")
    }
}
