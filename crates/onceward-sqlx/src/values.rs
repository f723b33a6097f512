//! Between sqlx's types and those of `onceward-sql`.

use onceward_sql::{Cell, Failure, Row, Statement, Value, describe};
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Column, Error, Postgres, Row as _, TypeInfo};

/// It prepares no named statement, which a pooler would lose.
pub(crate) fn query(statement: Statement) -> Query<'static, Postgres, PgArguments> {
    let query = sqlx::query(AssertSqlSafe(statement.sql)).persistent(false);
    statement.parameters.into_iter().fold(query, |query, value| match value {
        Value::Bool(value) => query.bind(value),
        Value::Int(value) => query.bind(value),
        Value::Bytes(value) => query.bind(value),
        Value::BoolArray(values) => query.bind(values),
        Value::IntArray(values) => query.bind(values),
        Value::BytesArray(values) => query.bind(values),
    })
}

pub(crate) fn row(row: &PgRow) -> Result<Row, Error> {
    let cell = |index: usize| match row.columns()[index].type_info().name() {
        "BOOL" => row.try_get(index).map(Cell::Bool),
        "INT8" => row.try_get(index).map(Cell::Int),
        "BYTEA" => row.try_get(index).map(Cell::Bytes),
        _ => Ok(Cell::Other),
    };
    (0..row.len()).map(cell).collect::<Result<_, _>>().map(Row)
}

pub(crate) fn failure(error: Error) -> Failure {
    let code = error.as_database_error().and_then(|error| error.code()).map(String::from);
    Failure { code, text: describe(&error), sent: true }
}
