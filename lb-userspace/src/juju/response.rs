//! Our answers. Any field too many or too few makes the consumer's hook fail.

use std::io;

use serde::Serialize;
use serde_json::{Value, json, ser::Formatter};

use super::host::Host;

/// The protocol version that we speak.
pub(super) const VERSION: &str = "1";

/// Why a request is not served.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Refusal {
    /// No apilb could serve it, because of this field of the request.
    Unsupported { field: &'static str, message: String },
    /// Something here stands in its way.
    Obstacle(String),
}

impl Refusal {
    pub(super) fn message(&self) -> &str {
        let (Self::Unsupported { message, .. } | Self::Obstacle(message)) = self;
        message
    }
}

/// How the key of each response begins.
pub(super) const PREFIX: &str = "response_";

/// The key of the response to the request with this name.
pub(super) fn key(name: &str) -> String {
    format!("{PREFIX}{name}")
}

/// The address in a response, if it has one, and the hash of the request that it answers.
pub(super) fn decode(text: &str) -> Option<(Host, Option<String>)> {
    let response: Value = serde_json::from_str(text).ok()?;
    let hash = response["received_hash"].as_str().map(str::to_owned);
    Some((response["address"].as_str()?.parse().ok()?, hash))
}

/// The response to the request with `sent_hash`.
pub(super) fn encode(outcome: Result<&str, &Refusal>, sent_hash: Option<&str>) -> String {
    let (error, fields) = match outcome {
        Ok(_) => (None, json!({})),
        Err(Refusal::Unsupported { field, message }) => {
            (Some("unsupported"), json!({ *field: message }))
        }
        Err(Refusal::Obstacle(_)) => (Some("provider_error"), json!({})),
    };
    python_json(&json!({
        "address": outcome.ok(),
        "error": error,
        "error_fields": fields,
        "error_message": outcome.err().map(Refusal::message),
        "received_hash": sent_hash,
    }))
}

/// What Python's `json.dumps` writes, so that a change of provider changes no byte.
pub(super) fn python_json(value: &Value) -> String {
    let mut bytes = Vec::new();
    value
        .serialize(&mut serde_json::Serializer::with_formatter(&mut bytes, Python))
        .expect("a vector takes any JSON");
    String::from_utf8_lossy(&bytes).into_owned()
}

struct Python;

impl Formatter for Python {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }

    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        writer: &mut W,
        text: &str,
    ) -> io::Result<()> {
        text.encode_utf16().try_for_each(|unit| match u8::try_from(unit) {
            Ok(byte @ b' '..=b'~') => writer.write_all(&[byte]),
            _ => write!(writer, "\\u{unit:04x}"),
        })
    }
}
