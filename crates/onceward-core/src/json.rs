//! A frozen canonical form of JSON, for fingerprints.
//!
//! Members are sorted, whitespace and escapes do not count, and numbers keep their exact decimal
//! value. `serde_json::Value` cannot do this: it rounds numbers, and its member order depends on
//! features that any crate in the user's build may turn on.

use std::borrow::Cow;

use serde::de::IgnoredAny;

/// How deep arrays and objects may nest.
pub const DEPTH_MAX: usize = 128;

/// What becomes of an object member whose value is `null`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NullMembers {
    /// It counts, as in a merge patch.
    Keep,
    /// It is the same as no member.
    Omit,
}

/// The canonical bytes of `text`, unless it is not JSON or nests too deep.
pub fn canonical(text: &[u8], nulls: NullMembers) -> Option<Vec<u8>> {
    canonical_with(text, nulls, None)
}

/// A part of a path, which leads from a value to one inside it.
#[derive(Debug)]
pub enum Segment<'a> {
    /// An object's member, by its name.
    Member(Cow<'a, str>),
    /// An array's item, by its index.
    Item(usize),
}

/// Says whether the value at a path counts.
pub type Selector<'a> = &'a dyn Fn(&[Segment<'_>]) -> bool;

/// The same, with only those members and items that count.
pub fn canonical_with(
    text: &[u8],
    nulls: NullMembers,
    counts: Option<Selector<'_>>,
) -> Option<Vec<u8>> {
    // Validated first, so the walk below need only find where each token ends.
    serde_json::from_slice::<IgnoredAny>(text).ok()?;
    let mut out = Vec::with_capacity(2 * text.len());
    Walk { rest: text, nulls, counts, path: Vec::new() }.value(&mut out, DEPTH_MAX)?;
    Some(out)
}

struct Walk<'a> {
    rest: &'a [u8],
    nulls: NullMembers,
    counts: Option<Selector<'a>>,
    /// It is kept only for `counts`.
    path: Vec<Segment<'a>>,
}

impl<'a> Walk<'a> {
    fn take_while(&mut self, mut wanted: impl FnMut(u8) -> bool) -> &'a [u8] {
        let length = self.rest.iter().take_while(|&&byte| wanted(byte)).count();
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }

    fn next_token_start(&mut self) -> Option<u8> {
        self.take_while(|byte| byte.is_ascii_whitespace() || byte == b',' || byte == b':');
        self.rest.first().copied()
    }

    fn eat(&mut self, bracket: u8) -> bool {
        let found = self.next_token_start() == Some(bracket);
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    fn value(&mut self, out: &mut Vec<u8>, depth_left: usize) -> Option<()> {
        if self.eat(b'{') {
            return self.object(out, depth_left.checked_sub(1)?);
        }
        if self.eat(b'[') {
            let depth_left = depth_left.checked_sub(1)?;
            out.push(b'[');
            let mut index = 0;
            while !self.eat(b']') {
                self.child(|| Segment::Item(index), out, depth_left)?;
                index += 1;
            }
            out.push(b']');
            return Some(());
        }
        match self.next_token_start()? {
            b'"' => write_string(out, &self.string()?),
            b't' | b'f' | b'n' => out.push(self.take_while(|byte| byte.is_ascii_lowercase())[0]),
            _ => write_number(
                out,
                self.take_while(|byte| {
                    matches!(byte, b'0'..=b'9' | b'+' | b'-' | b'.' | b'e' | b'E')
                }),
            )?,
        }
        Some(())
    }

    /// Writes a member's or an item's value if it counts, and says whether it does.
    fn child(
        &mut self,
        segment: impl FnOnce() -> Segment<'a>,
        out: &mut Vec<u8>,
        depth_left: usize,
    ) -> Option<bool> {
        let Some(counts) = self.counts else { return self.value(out, depth_left).and(Some(true)) };
        let start = out.len();
        self.path.push(segment());
        self.value(out, depth_left)?;
        let counts = counts(&self.path);
        self.path.pop();
        if !counts {
            out.truncate(start);
        }
        Some(counts)
    }

    fn object(&mut self, out: &mut Vec<u8>, depth_left: usize) -> Option<()> {
        let (mut members, mut values) = (Vec::new(), Vec::with_capacity(256));
        while !self.eat(b'}') {
            let (name, start) = (self.string()?, values.len());
            let segment = || Segment::Member(String::from_utf8_lossy(&name).into_owned().into());
            let counts = self.child(segment, &mut values, depth_left)?;
            if counts && (self.nulls == NullMembers::Keep || values[start..] != *b"n") {
                members.push((name, start..values.len()));
            }
        }
        // Stable, because the order of repeated names decides which one a parser keeps.
        members.sort_by(|a, b| a.0.cmp(&b.0));
        out.push(b'{');
        for (name, value) in members {
            write_string(out, &name);
            out.extend_from_slice(&values[value]);
        }
        out.push(b'}');
        Some(())
    }

    fn string(&mut self) -> Option<Cow<'a, [u8]>> {
        let mut end = 1;
        while *self.rest.get(end)? != b'"' {
            end += if self.rest[end] == b'\\' { 2 } else { 1 };
        }
        let (quoted, rest) = self.rest.split_at(end + 1);
        self.rest = rest;
        if quoted.contains(&b'\\') {
            return Some(serde_json::from_slice::<String>(quoted).ok()?.into_bytes().into());
        }
        Some(quoted[1..end].into())
    }
}

fn write_string(out: &mut Vec<u8>, text: &[u8]) {
    out.push(b's');
    out.extend_from_slice(&(text.len() as u64).to_le_bytes());
    out.extend_from_slice(text);
}

/// Writes the significant digits and a power of ten, so that `1e2`, `100` and `100.0` agree.
fn write_number(out: &mut Vec<u8>, text: &[u8]) -> Option<()> {
    let text = std::str::from_utf8(text).ok()?;
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = Cow::from(whole.trim_start_matches('-')) + fraction;
    let unpadded = digits.trim_end_matches('0');
    let shift = (digits.len() - unpadded.len()) as i64 - fraction.len() as i64;
    let exponent = exponent.parse::<i64>().ok()?.checked_add(shift)?;
    let significant = unpadded.trim_start_matches('0');
    if significant.is_empty() {
        out.push(b'0');
        return Some(());
    }
    out.push(if whole.starts_with('-') { b'-' } else { b'+' });
    out.extend_from_slice(significant.as_bytes());
    out.push(b'e');
    out.extend_from_slice(&exponent.to_le_bytes());
    Some(())
}
