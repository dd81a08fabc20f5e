//! Makes `deploy/apilb.schema.json` from the config's types, whose comments become its descriptions.
//!
//! It describes the usual spelling of each value. The parser also takes a keyword in another case, or
//! a number in quotes.

use std::{borrow::Cow, fs};

use schemars::{
    JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings, json_schema,
    transform::RecursiveTransform,
};
use serde_json::Value;

use super::{
    Backend, BackendAddress, Bounded, Document, Frontend, Name, Period, Port, PortRange, Prefix,
    Vip, health::TlsName, values::Limit,
};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/apilb.schema.json");
const DURATION: &str = "([0-9]+(\\.[0-9]+)? ?[a-z]+ ?)+";

/// Gives a type a schema that stands wherever the type is used.
macro_rules! described {
    ($type:ty $([$($generics:tt)*])?, |$generator:pat_param| $schema:tt) => {
        impl<$($($generics)*)?> JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }
            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }
            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

/// One address, or a list.
pub(super) struct Addresses;
/// A VIP in any of its three shapes.
pub(super) struct AnyVip;
/// A backend in either of its shapes.
pub(super) struct AnyBackend;

described!(Bounded<MIN, MAX> [const MIN: u32, const MAX: u32], |_| {"type": "integer", "minimum": MIN, "maximum": MAX});
described!(Port, |_| {"type": "integer", "minimum": 1, "maximum": 65535});
described!(PortRange, |_| {"type": "string", "pattern": "^[0-9]+ ?- ?[0-9]+$"});
described!(Name, |_| {"type": "string", "minLength": 1, "maxLength": 128});
described!(TlsName, |_| {"type": "string"});
described!(Period, |_| {"type": "string", "pattern": format!("^{DURATION}$")});
described!(Limit, |_| {"type": "string", "pattern": format!("^(never|{DURATION})$")});
described!(Frontend, |_| {"type": "string", "pattern": ":[0-9]+$|://"});
described!(BackendAddress, |_| {"type": "string", "pattern": ".:[0-9]+$|://"});
described!(Prefix, |_| {"type": "string"});
described!(Addresses, |_| {"type": ["string", "array"], "items": {"type": "string"}, "minItems": 1});
described!(AnyVip, |all| {"anyOf": [all.subschema_for::<Addresses>(), all.subschema_for::<Vip>()]});
described!(AnyBackend, |all| {"anyOf": [all.subschema_for::<BackendAddress>(), all.subschema_for::<Backend>()]});

/// Numbers are stored as texts, and an unset key as null, but nobody writes them so.
fn tidy(schema: &mut Schema) {
    match schema.remove("default") {
        None | Some(Value::Null | Value::Object(_)) => {}
        Some(default) => {
            let number = default.as_str().and_then(|text| text.parse::<u32>().ok());
            schema.insert("default".into(), number.map_or(default, Value::from));
        }
    }
}

#[test]
fn the_shipped_schema_is_that_of_the_types() {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(tidy));
    let schema = settings.into_generator().into_root_schema_for::<Document>();
    let text = serde_json::to_string_pretty(&schema).unwrap() + "\n";
    if std::env::var_os("APILB_WRITE_SCHEMA").is_some() {
        fs::write(FILE, &text).unwrap();
    }
    assert!(
        fs::read_to_string(FILE).is_ok_and(|shipped| shipped == text),
        "the schema is out of date; run `APILB_WRITE_SCHEMA=1 cargo xtask test --unit schema`"
    );
}
