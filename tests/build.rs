//! Makes the example `service` for PostgreSQL, by changing only the line that opens its store.

const EXAMPLE: &str = "../crates/onceward-http/examples/service/main.rs";
const EMBEDDED: &str = r#"settings.multi_process(true).open(var("STORE")?)?"#;
const POSTGRES: &str =
    r#"onceward_postgres::builder(var("STORE")?).store(settings).connect().await?"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={EXAMPLE}");
    let source = std::fs::read_to_string(EXAMPLE)?;
    assert!(source.contains(EMBEDDED), "the example opens its store in another way");
    // The program that includes this names the modules itself.
    let code = &source[source.find("use std").ok_or("the example imports nothing")?..];
    let path = std::path::Path::new(&std::env::var("OUT_DIR")?).join("service_on_postgres.rs");
    Ok(std::fs::write(path, code.replace(EMBEDDED, POSTGRES))?)
}
