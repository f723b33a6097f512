//! Stands for a gateway's client. It sends a line of JSON to the address in `GATEWAY`, and reads one
//! back. Without that variable, each call is printed and succeeds.

use std::time::Duration;

use onceward::Failure;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::account::Account;

#[derive(serde::Deserialize)]
pub struct Order {
    pub card: String,
    pub cents: u32,
}

pub async fn hold(key: String, account: &Account, order: &Order) -> Result<String, Failure> {
    call(json!({"key": key, "hold": order.card, "cents": order.cents, "account": account.name}))
        .await
}

pub async fn capture(key: String, hold: &str) -> Result<String, Failure> {
    call(json!({"key": key, "capture": hold})).await
}

async fn call(request: Value) -> Result<String, Failure> {
    let Ok(address) = std::env::var("GATEWAY") else {
        println!("the gateway got the key {}", request["key"]);
        return Ok(request["key"].as_str().unwrap_or_default().into());
    };
    let mut gateway = TcpStream::connect(address).await.map_err(Failure::nothing_happened)?;
    gateway.write_all(format!("{request}\n").as_bytes()).await?;
    let (mut gateway, mut line) = (BufReader::new(gateway), String::new());
    tokio::time::timeout(Duration::from_secs(30), gateway.read_line(&mut line)).await??;
    let answer: Value = serde_json::from_str(&line)?;
    match (answer["id"].as_str(), answer["declined"].as_str()) {
        (Some(id), _) => Ok(id.into()),
        (_, Some(reason)) => Err(Failure::refuse(reason)),
        _ => Err("the gateway has failed".into()),
    }
}
