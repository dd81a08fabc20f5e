//! The log on standard error, for people or for programs.

use std::io::Write as _;

use clap::ValueEnum;
use env_logger::{Builder, Env};
use log::kv::{self, Key, VisitSource};
use serde_json::{Map, Value};

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    /// An object on each line
    Json,
}

struct Fields(Map<String, Value>);

impl VisitSource<'_> for Fields {
    fn visit_pair(&mut self, key: Key, value: kv::Value) -> Result<(), kv::Error> {
        self.0.insert(
            key.to_string(),
            value.to_u64().map_or_else(|| value.to_string().into(), Value::from),
        );
        Ok(())
    }
}

pub fn start(format: Format) {
    // The netlink crates warn of every attribute that is newer than they are.
    let mut builder = Builder::from_env(
        Env::new().filter_or("APILB_LOG", "error,lb_userspace=info,lb_ebpf=info"),
    );
    builder.format(move |out, record| {
        let (time, level, message) =
            (out.timestamp_millis(), record.level(), record.args().to_string());
        if matches!(format, Format::Text) {
            return writeln!(out, "[{time} {level:5}] {}", crate::error::one_line(&message));
        }
        let fixed = [
            ("time", time.to_string()),
            ("level", level.as_str().to_lowercase()),
            ("message", message),
        ];
        let mut fields =
            Fields(fixed.into_iter().map(|(key, value)| (key.to_owned(), value.into())).collect());
        let _ = record.key_values().visit(&mut fields);
        writeln!(out, "{}", Value::Object(fields.0))
    });
    builder.init();
}
