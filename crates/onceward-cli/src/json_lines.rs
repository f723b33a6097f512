//! Reading a file of JSON Lines.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::failure::{Exit, Failure, Result};

/// Above the largest result in base64.
const LINE_BYTES_MAX: u64 = 512 << 20;

/// The path, unless it stands for standard input or output.
pub(crate) fn named(file: Option<PathBuf>) -> Option<PathBuf> {
    file.filter(|path| path != Path::new("-"))
}

/// The lines that are not blank, with their numbers.
pub(crate) struct JsonLines {
    input: BufReader<Box<dyn Read>>,
    name: PathBuf,
    number: u64,
    is_first: bool,
}

impl JsonLines {
    pub(crate) fn open(file: Option<PathBuf>) -> Result<Self> {
        let file = named(file);
        let name = file.clone().unwrap_or("-".into());
        let input: Box<dyn Read> = match file {
            Some(path) => {
                Box::new(File::open(&path).map_err(|error| Failure::of_file("read", &path, error))?)
            }
            None => Box::new(io::stdin()),
        };
        let input = BufReader::with_capacity(1 << 16, input);
        Ok(Self { input, name, number: 0, is_first: true })
    }

    pub(crate) fn next_line(&mut self) -> Result<Option<(u64, Vec<u8>)>> {
        loop {
            let mut bytes = Vec::new();
            let read = (&mut self.input).take(LINE_BYTES_MAX).read_until(b'\n', &mut bytes);
            let length = read.map_err(|error| Failure::of_file("read", &self.name, error))?;
            self.number += 1;
            let line = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
            if length == 0 {
                return Ok(None);
            } else if line.is_empty() {
                continue;
            } else if std::mem::take(&mut self.is_first) && line.starts_with(b"[") {
                return Err(Exit::Failed.because(
                    "the file is a JSON array, and must have one object a line: `jq -c '.[]'` converts it",
                ));
            } else if length as u64 == LINE_BYTES_MAX {
                let message = format!("line {} is over {LINE_BYTES_MAX} bytes", self.number);
                return Err(Exit::Partial.because(message + "; the rest was not read"));
            }
            return Ok(Some((self.number, line.into())));
        }
    }
}
