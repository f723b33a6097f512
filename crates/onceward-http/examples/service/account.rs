//! Stands for authentication: the secret `sk_alice` is the account `alice`.

use axum::extract::Request;
use axum::http::{StatusCode, header, request};
use axum::middleware::Next;
use axum::response::Response;

#[derive(Clone)]
pub struct Account {
    pub name: String,
}

impl Account {
    pub fn of(name: &str) -> Self {
        Self { name: name.into() }
    }
}

pub async fn authenticate(mut request: Request, next: Next) -> Result<Response, StatusCode> {
    let secret = request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
    let account = secret.and_then(|it| it.strip_prefix("Bearer sk_")).map(Account::of);
    request.extensions_mut().insert(account.ok_or(StatusCode::UNAUTHORIZED)?);
    Ok(next.run(request).await)
}

pub fn tenant(request: &request::Parts) -> Option<String> {
    Some(request.extensions.get::<Account>()?.name.clone())
}
