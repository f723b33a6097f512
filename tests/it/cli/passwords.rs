//! A server's password from the environment. Each test has a user of its own, so that the others
//! still need none.

mod shared {
    use std::fs;
    use std::process::Command;

    use crate::support::eventually;

    /// It has each character that means something in a URL.
    const PASSWORD: &str = "p@ss:w/o?r=d&%41#é";
    const ENCODED: &str = "p%40ss%3Aw%2Fo%3Fr%3Dd%26%2541%23%C3%A9";

    fn variable(name: &str) -> String {
        std::env::var(name).unwrap()
    }

    /// Whether an import of nothing, which creates what is missing, reaches the server.
    fn logs_in(url: &str, namespace: &str, passwords: &[(&str, &str)]) -> bool {
        let mut tool = Command::new(env!("CARGO_BIN_EXE_tool"));
        tool.args(["import", url, "/dev/null", "--namespace", namespace]).env_clear();
        let output = tool.envs(passwords.iter().copied()).output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(!errors.contains(PASSWORD) && !errors.contains(ENCODED), "{errors}");
        output.status.success()
    }

    #[test]
    #[ignore = "needs servers"]
    fn the_password_of_postgres_comes_from_pgpassword_unless_the_url_has_one() {
        let (admin, user) = (variable("ONCEWARD_POSTGRES_URL"), format!("u{}", fastrand::u64(..)));
        let rules = format!("{}/postgres/pg_hba.conf", variable("ONCEWARD_SERVERS"));
        let own_rule = format!("host all {user} 127.0.0.1/32 scram-sha-256\n");
        // A reload for another test must never find half a file.
        fs::write(format!("{rules}.new"), own_rule + &fs::read_to_string(&rules).unwrap()).unwrap();
        fs::rename(format!("{rules}.new"), &rules).unwrap();
        let sql = format!(
            "CREATE ROLE {user} LOGIN SUPERUSER PASSWORD '{PASSWORD}'; SELECT pg_reload_conf()"
        );
        let mut psql = Command::new("psql");
        psql.args([&admin, "-c", &sql]).env("PGCLIENTENCODING", "UTF8");
        assert!(psql.output().unwrap().status.success());

        let server = admin.split_once('@').unwrap().1;
        let url = format!("postgres://{user}@{server}");
        eventually(|| !logs_in(&url, &user, &[]));
        let (right, wrong) = ([("PGPASSWORD", PASSWORD)], [("PGPASSWORD", "wrong")]);
        assert!(logs_in(&url, &user, &right));
        assert!(logs_in(
            &format!("postgres://{server}&user={user}&application_name=a@b"),
            &user,
            &right
        ));
        assert!(!logs_in(&url, &user, &wrong));
        assert!(!logs_in(&url, &user, &[("REDISCLI_AUTH", PASSWORD)]));
        assert!(logs_in(&format!("postgres://{user}:{ENCODED}@{server}"), &user, &wrong));
        assert!(logs_in(&format!("{url}&password={ENCODED}"), &user, &wrong));
    }

    #[test]
    #[ignore = "needs servers"]
    fn the_password_of_redis_comes_from_either_clients_variable_unless_the_url_has_one() {
        let (admin, user) = (variable("ONCEWARD_REDIS_URL"), format!("u{}", fastrand::u64(..)));
        let mut connection = redis::Client::open(&*admin).unwrap().get_connection().unwrap();
        let rules = ["SETUSER", &user, "on", &format!(">{PASSWORD}"), "~*", "+@all"];
        redis::cmd("ACL").arg(&rules).exec(&mut connection).unwrap();

        let server = admin.split_once("://").unwrap().1;
        let url = format!("redis://{user}@{server}");
        let (right, wrong) = (("REDISCLI_AUTH", PASSWORD), ("REDISCLI_AUTH", "wrong"));
        assert!(logs_in(&url, &user, &[right]));
        assert!(logs_in(&url, &user, &[("VALKEYCLI_AUTH", PASSWORD), wrong]));
        assert!(logs_in(&url, &user, &[("VALKEYCLI_AUTH", ""), right]));
        assert!(!logs_in(&url, &user, &[wrong]));
        assert!(logs_in(&format!("redis://{user}:{ENCODED}@{server}"), &user, &[wrong]));
    }
}
