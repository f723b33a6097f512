//! What makes a server or a table unfit to hold keys.

use std::sync::Arc;

use onceward::{Error, ErrorKind};
use onceward_remote::Tried;

use crate::driver::{Statement, Value};
use crate::limiter::Limiter;
use crate::schema::Located;

/// Whether the server syncs before it answers.
pub(crate) const SYNCS: &str = "current_setting('fsync') = 'on'";

/// What becomes of a server with `fsync` off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsynced {
    /// It gets no new claims.
    Refused,
    /// It is used like any other.
    Allowed,
}

/// Who connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A service, which must not start on a server or a table that is unfit.
    Service,
    /// An operator's tool, which must be able to read and resolve there all the same.
    Inspection,
}

impl Unsynced {
    /// The SQL for whether the server may take new claims. It is part of each claim, so a reload
    /// of the server's settings counts at once.
    pub(crate) fn admits_claims(self) -> &'static str {
        match self {
            Self::Refused => SYNCS,
            Self::Allowed => "true",
        }
    }

    pub(crate) fn refusal(self, syncs: bool) -> Option<Error> {
        let message = "the PostgreSQL server has fsync off, so a crash of its machine can lose \
                       keys, whose work would run twice; set fsync = on, or call allow_unsynced()";
        (self == Self::Refused && !syncs).then(|| Error::new(ErrorKind::Unsupported, message))
    }
}

/// Lists the roles to which default privileges have opened the table `$1`, whose versions are in
/// `$2`. The manual grants only a column of the latter, so a right to all of it marks an accident.
/// Roles that log in are the operator's own, and so is a group that gives the store its rights.
const EXPOSED_TO: &str = "
    SELECT convert_to(string_agg(
        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, ', '), 'UTF8')
    FROM pg_class AS records, pg_class AS versions, LATERAL (
        SELECT grantee FROM aclexplode(records.relacl)
        INTERSECT SELECT grantee FROM aclexplode(versions.relacl)
        INTERSECT SELECT grantee FROM pg_default_acl, aclexplode(defaclacl)
            WHERE defaclobjtype = 'r' AND defaclrole = records.relowner
                AND defaclnamespace IN (0, records.relnamespace)
    ) AS opened
    WHERE records.oid = to_regclass(convert_from($1, 'UTF8'))
        AND versions.oid = to_regclass(convert_from($2, 'UTF8'))
        AND NOT records.relrowsecurity AND grantee <> records.relowner
        AND NOT EXISTS (
            SELECT FROM pg_roles WHERE oid = grantee AND (rolcanlogin
                OR pg_has_role(oid, 'USAGE') AND NOT pg_has_role(records.relowner, 'USAGE'))
        )";

/// The store does not revoke these rights itself, because running programs may depend on them.
pub(crate) async fn refuse_if_exposed(table: &Located, limiter: &Arc<Limiter>) -> Tried<()> {
    let Located { records, versions } = table;
    let names = [records, versions].map(|name| Value::Bytes(name.as_bytes().into()));
    let row = limiter.query_one(Statement::new(&EXPOSED_TO.into(), names)).await?;
    let Some(roles) = row.optional_bytes(0)?.map(String::from_utf8_lossy) else { return Ok(()) };
    let message = format!(
        "default privileges have opened the table of keys to {roles}; as its owner, run \
         `REVOKE ALL ON {records}, {versions} FROM {roles}`, and then grant on {records} alone \
         what a role does need"
    );
    Err(Error::new(ErrorKind::Unsupported, message).into())
}
