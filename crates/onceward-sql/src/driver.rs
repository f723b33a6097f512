//! What the backend needs of a driver, in types that are no driver's own.

use std::sync::Arc;

use onceward_core::{BoxFuture, Error, ErrorKind, Timestamp};
use onceward_remote::Tried;

use crate::failure::Failure;

/// The answer to a statement.
pub type Rows = Result<Vec<Row>, Failure>;

/// What a driver makes of a commit whose wait for a synchronous standby was cancelled. The server
/// reports a success, and only adds a warning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CancelledWait {
    /// It returns [`Failure::cancelled_wait`], so a write that succeeds has reached the standbys.
    Fails,
    /// It cannot see the warning.
    Succeeds,
}

/// Runs statements on a pool of connections. The backend limits how many run at once.
pub trait Driver: Send + Sync + 'static {
    /// Runs a statement in a transaction of its own, under the [`Session`](crate::Session)'s
    /// settings. Dropping the future closes its connection.
    fn run(self: Arc<Self>, statement: Statement) -> BoxFuture<Rows>;

    /// The same on a new connection, outside the pool.
    fn run_apart(self: Arc<Self>, statement: Statement) -> BoxFuture<Rows>;

    /// Whether it notices a cancelled wait for a standby.
    fn cancelled_wait(&self) -> CancelledWait;

    /// Closes the idle connections, because they may be dead.
    fn drop_idle(&self) {}

    /// The same, and keeps none from now on.
    fn close(&self) {}
}

/// SQL with its parameters.
#[derive(Debug)]
pub struct Statement {
    /// Made by this crate, of nothing but its own text and the table's quoted name.
    pub sql: Arc<str>,
    /// From `$1` on. One statement always has the same types.
    pub parameters: Vec<Value>,
}

impl Statement {
    pub(crate) fn new(sql: &Arc<str>, parameters: impl Into<Vec<Value>>) -> Self {
        Self { sql: sql.clone(), parameters: parameters.into() }
    }
}

/// A parameter.
#[derive(Debug)]
pub enum Value {
    /// `boolean`
    Bool(bool),
    /// `bigint`
    Int(Option<i64>),
    /// `bytea`
    Bytes(Vec<u8>),
    /// `boolean[]`
    BoolArray(Vec<bool>),
    /// `bigint[]`
    IntArray(Vec<Option<i64>>),
    /// `bytea[]`
    BytesArray(Vec<Vec<u8>>),
}

/// A column of a row.
#[derive(Debug)]
pub enum Cell {
    /// `boolean`
    Bool(Option<bool>),
    /// `bigint`
    Int(Option<i64>),
    /// `bytea`
    Bytes(Option<Vec<u8>>),
    /// Any other type.
    Other,
}

/// A row of an answer.
#[derive(Debug)]
pub struct Row(pub Vec<Cell>);

fn wrong_column<T>(index: usize) -> Tried<T> {
    let message = format!("the table is not onceward's: column {index} of an answer is wrong");
    Err(Error::new(ErrorKind::Damaged, message).into())
}

impl Row {
    pub(crate) fn bool(&self, index: usize) -> Tried<bool> {
        match self.0.get(index) {
            Some(&Cell::Bool(Some(value))) => Ok(value),
            _ => wrong_column(index),
        }
    }

    pub(crate) fn optional_number(&self, index: usize) -> Tried<Option<u64>> {
        match self.0.get(index) {
            Some(Cell::Int(value)) => Ok(value.map(i64::cast_unsigned)),
            _ => wrong_column(index),
        }
    }

    pub(crate) fn number(&self, index: usize) -> Tried<u64> {
        self.optional_number(index)?.map_or_else(|| wrong_column(index), Ok)
    }

    pub(crate) fn time(&self, index: usize) -> Tried<Timestamp> {
        self.number(index).map(Timestamp::from_micros)
    }

    pub(crate) fn optional_bytes(&self, index: usize) -> Tried<Option<&[u8]>> {
        match self.0.get(index) {
            Some(Cell::Bytes(value)) => Ok(value.as_deref()),
            _ => wrong_column(index),
        }
    }

    pub(crate) fn bytes(&self, index: usize) -> Tried<&[u8]> {
        self.optional_bytes(index)?.map_or_else(|| wrong_column(index), Ok)
    }
}
