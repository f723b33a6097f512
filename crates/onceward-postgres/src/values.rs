//! Between the driver's types and those of `onceward-sql`.

use onceward_sql::{Cell, Failure, Row, Statement, Value, describe};
use tokio_postgres::Error;
use tokio_postgres::types::{ToSql, Type};

pub(crate) fn typed(statement: &Statement) -> Vec<(&(dyn ToSql + Sync), Type)> {
    let parameters = statement.parameters.iter();
    parameters
        .map(|value| -> (&(dyn ToSql + Sync), Type) {
            match value {
                Value::Bool(value) => (value, Type::BOOL),
                Value::Int(value) => (value, Type::INT8),
                Value::Bytes(value) => (value, Type::BYTEA),
                Value::BoolArray(values) => (values, Type::BOOL_ARRAY),
                Value::IntArray(values) => (values, Type::INT8_ARRAY),
                Value::BytesArray(values) => (values, Type::BYTEA_ARRAY),
            }
        })
        .collect()
}

pub(crate) fn row(row: &tokio_postgres::Row) -> Result<Row, Error> {
    let cell = |index: usize| match *row.columns()[index].type_() {
        Type::BOOL => row.try_get(index).map(Cell::Bool),
        Type::INT8 => row.try_get(index).map(Cell::Int),
        Type::BYTEA => row.try_get(index).map(Cell::Bytes),
        _ => Ok(Cell::Other),
    };
    (0..row.len()).map(cell).collect::<Result<_, _>>().map(Row)
}

pub(crate) fn failure(error: Error) -> Failure {
    let mut text = describe(&error);
    if text.contains("invalid peer certificate") {
        text +=
            "; give its issuer as sslrootcert, or use sslmode=no-verify to encrypt without checks";
    }
    Failure { code: error.code().map(|code| code.code().into()), text, sent: true }
}
