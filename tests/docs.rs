//! Runs the Rust examples of the README and the manual.
#![cfg(doctest)]

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/adapters.md")]
struct Adapters;

#[doc = include_str!("../docs/encryption.md")]
struct Encryption;

#[doc = include_str!("../docs/http.md")]
struct Http;

#[doc = include_str!("../docs/recipes.md")]
struct Recipes;

#[doc = include_str!("../docs/scaling.md")]
struct Scaling;
