//! Tables, JSON, progress bars and questions.

use std::io::{self, IsTerminal, Write};

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use crate::failure::{Exit, Result};

/// Named values, in the order in which they are shown.
pub(crate) type Fields = Vec<(&'static str, Value)>;

pub(crate) struct Terminal {
    pub(crate) json: bool,
    pub(crate) confirmed: bool,
}

/// The text with every character escaped that could move the cursor or reorder the line.
pub(crate) fn harmless(text: &str) -> String {
    let escaped = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escaped).collect()
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => harmless(text),
        other => harmless(&other.to_string()),
    }
}

/// JSON itself lets C1 controls and direction marks through.
pub(crate) fn write_json(out: &mut impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    let text = serde_json::to_string(value)?;
    if text.bytes().all(|byte| byte < 0x7f) {
        return writeln!(out, "{text}");
    }
    for c in text.chars() {
        if c < '\x7f' || c.escape_debug().len() == 1 {
            write!(out, "{c}")?;
        } else {
            c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))?;
        }
    }
    writeln!(out)
}

fn print(table: &mut Table) -> Result<()> {
    table.load_style(presets::NOTHING).column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    Ok(writeln!(io::stdout(), "{}", table.trim_fmt())?)
}

impl Terminal {
    /// One thing: a name and a value on each line.
    pub(crate) fn show(&self, fields: Fields) -> Result<()> {
        if self.json {
            return Ok(write_json(&mut io::stdout().lock(), &Value::from_iter(fields))?);
        }
        let rows = fields.iter().map(|(name, value)| [name.replace('_', " "), cell(value)]);
        print(Table::new().add_rows(rows))
    }

    /// Several things with the same fields: one on each line.
    pub(crate) fn show_all(&self, rows: Vec<Fields>) -> Result<()> {
        let Some(first) = rows.first().filter(|_| !self.json) else {
            return rows.into_iter().try_for_each(|row| self.show(row));
        };
        let header = first.iter().map(|(name, _)| name.replace('_', " ").to_uppercase());
        let cells = rows.iter().map(|row| row.iter().map(|(_, value)| cell(value)));
        print(Table::new().set_header(header).add_rows(cells))
    }

    pub(crate) fn confirm(&self, question: &str) -> Result<()> {
        if self.confirmed {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(Exit::NotConfirmed.because(format!("{question} Pass --yes to confirm.")));
        }
        write!(io::stderr(), "{} [y/N] ", harmless(question))?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        if !matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
            return Err(Exit::NotConfirmed.because("nothing was changed"));
        }
        Ok(())
    }
}

pub(crate) fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", harmless(text));
}

/// Counts on standard error, if that is a terminal, and becomes a bar once it has a length.
#[derive(Clone)]
pub(crate) struct Progress(pub(crate) ProgressBar);

impl Progress {
    pub(crate) fn new(doing: &'static str) -> Self {
        let bar = ProgressBar::new_spinner().with_style(style("{msg} {spinner} {human_pos}"));
        bar.enable_steady_tick(std::time::Duration::from_millis(200));
        Self(bar.with_message(doing).with_finish(ProgressFinish::AndClear))
    }

    pub(crate) fn set(&self, done: u64, total: u64) {
        if self.0.length().is_none() {
            self.0.set_style(style("{msg} {wide_bar} {human_pos}/{human_len}, {eta} left"));
            self.0.set_length(total);
        }
        self.0.set_position(done);
    }

    pub(crate) fn for_engine(&self) -> onceward_engine::Progress {
        let this = self.clone();
        std::sync::Arc::new(move |done, total| this.set(done, total))
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
}
