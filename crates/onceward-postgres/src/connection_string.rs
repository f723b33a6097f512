//! Reading a connection string, in either of libpq's two forms, into its parameters.
//!
//! The driver's own reader refuses many of libpq's parameters, and gives no way to set them aside.

use std::collections::BTreeMap;
use std::fmt::Display;

use onceward::{Error, ErrorKind, Result};
use percent_encoding::percent_decode_str;

/// Each of these holds a list, with commas between its items.
const LISTS: [&str; 3] = ["host", "hostaddr", "port"];

/// No message quotes a value, because any of them may be a misplaced password.
pub(crate) fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("the PostgreSQL URL is not valid: {cause}"))
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Parameters(BTreeMap<String, Vec<u8>>);

impl Parameters {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        // A secret that was read from a file often ends with a line break.
        let text = text.trim();
        match ["postgres://", "postgresql://"].iter().find_map(|start| text.strip_prefix(start)) {
            Some(rest) => Self::of_url(rest),
            None if text.split('=').next().is_some_and(|start| start.contains("://")) => {
                Err(invalid("it must start with postgres:// or postgresql://"))
            }
            None => Self::of_pairs(text),
        }
    }

    pub(crate) fn take_bytes(&mut self, name: &str) -> Option<Vec<u8>> {
        self.0.remove(name)
    }

    /// As in libpq, an empty value counts as none.
    pub(crate) fn take(&mut self, name: &str) -> Result<Option<String>> {
        let text = self.take_bytes(name).filter(|value| !value.is_empty()).map(String::from_utf8);
        text.transpose().map_err(|_| invalid(format!("`{name}` is not UTF-8")))
    }

    pub(crate) fn take_list(&mut self, name: &str) -> Result<Vec<String>> {
        Ok(self.take(name)?.iter().flat_map(|list| list.split(',')).map(String::from).collect())
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    fn add(&mut self, name: &str, value: impl IntoIterator<Item = u8>) {
        match self.0.get_mut(name) {
            Some(list) if LISTS.contains(&name) => list.extend([b','].into_iter().chain(value)),
            _ => drop(self.0.insert(name.into(), value.into_iter().collect())),
        }
    }

    fn of_url(url: &str) -> Result<Self> {
        let mut parameters = Self::default();
        // A password may hold a `/` or a `?`, and a parameter's value may hold an `@`.
        let is_in_query = |before: &str| {
            let query = before.split_once('/').and_then(|(_, path)| path.split_once('?'));
            query.is_some_and(|(_, query)| query.contains('='))
        };
        let (credentials, rest) =
            url.split_once('@').filter(|(before, _)| !is_in_query(before)).unwrap_or(("", url));
        let mut credentials = credentials.splitn(2, ':');
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (user, password) = (credentials.next(), credentials.next());
        for (name, value) in [("user", user), ("password", password), ("dbname", Some(database))] {
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                parameters.add(name, percent_decode_str(value));
            }
        }
        for host in hosts.split(',').filter(|_| !hosts.is_empty()) {
            let (host, port) = match host.strip_prefix('[') {
                Some(address) => {
                    address.split_once(']').ok_or_else(|| invalid("a `]` is missing"))?
                }
                None => host.split_at(host.find(':').unwrap_or(host.len())),
            };
            parameters.add("host", percent_decode_str(host));
            parameters.add("port", percent_decode_str(port.strip_prefix(':').unwrap_or(port)));
        }
        let mut overrides = Self::default();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) =
                pair.split_once('=').ok_or_else(|| invalid("a parameter has no `=`"))?;
            overrides.add(&percent_decode_str(name).decode_utf8_lossy(), percent_decode_str(value));
        }
        parameters.0.extend(overrides.0);
        Ok(parameters)
    }

    fn of_pairs(mut text: &str) -> Result<Self> {
        let mut parameters = Self::default();
        while !text.is_empty() {
            let (name, rest) =
                (text.split_once('=').map(|(name, rest)| (name.trim(), rest.trim_start())))
                    .filter(|(name, _)| !name.contains(char::is_whitespace))
                    .ok_or_else(|| invalid("a parameter has no `=`"))?;
            let is_quoted = rest.starts_with('\'');
            let (mut characters, mut value) =
                (rest[usize::from(is_quoted)..].chars(), String::new());
            loop {
                match characters.next() {
                    Some('\\') => value.extend(characters.next()),
                    Some('\'') if is_quoted => break,
                    Some(character) if is_quoted || !character.is_whitespace() => {
                        value.push(character)
                    }
                    None if is_quoted => return Err(invalid("a quote is not closed")),
                    _ => break,
                }
            }
            parameters.add(name, value.into_bytes());
            text = characters.as_str().trim_start();
        }
        Ok(parameters)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_url_means_the_same_as_its_pairs() {
        for (url, pairs) in [
            (
                "postgres://app:p%40ss@one:1,[::1],two/shop?sslmode=require\r\n",
                "user=app password=p@ss host=one,::1,two port=1,, dbname=shop sslmode = require",
            ),
            ("postgresql://app:a/b?c@db", "user=app password=a/b?c host=db port=''"),
            ("postgres://db/shop?user=app@corp", "host=db port='' dbname=shop user=app@corp"),
            ("postgres://unused:6/?host=%2Frun&host=b&", "host=/run host=b port=6"),
            ("postgres:///?options=-c%20a%3D%27b%27", r"options='-c a=\'b\''"),
        ] {
            assert_eq!(Parameters::parse(url).unwrap(), Parameters::parse(pairs).unwrap());
        }
    }

    #[test]
    fn a_broken_string_names_its_fault_and_no_value() {
        for (text, cause) in [
            ("postgres://[::1/hunter2", "a `]` is missing"),
            ("postgres://db?hunter2", "a parameter has no `=`"),
            ("password=my hunter2 host=db", "a parameter has no `=`"),
            ("password='hunter2", "a quote is not closed"),
            ("mysql://app:hunter2@db?a=b", "it must start with postgres:// or postgresql://"),
        ] {
            assert_eq!(
                Parameters::parse(text).unwrap_err().to_string(),
                invalid(cause).to_string()
            );
        }
    }
}
