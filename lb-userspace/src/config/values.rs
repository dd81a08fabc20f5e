//! Single values. Each is checked as it is read, so that the parser can name its line.

use std::{
    fmt::{self, Display},
    marker::PhantomData,
    str::FromStr,
    time::Duration,
};

use serde::{Deserialize, Deserializer, de};

/// Reads any scalar as text, without the spaces around it, and parses it.
pub(super) fn parse<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    deserializer: D,
) -> Result<T, D::Error> {
    struct Text<T>(PhantomData<T>);
    impl<T: FromStr<Err = String>> de::Visitor<'_> for Text<T> {
        type Value = T;
        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a single value")
        }
        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.trim().parse().map_err(E::custom)
        }
    }
    deserializer.deserialize_string(Text(PhantomData))
}

/// Reads an optional list that must not be left blank.
///
/// Commenting out the last entry of `allow` must not admit everyone, nor a cut-off file drop `services`.
pub(super) fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<Vec<T>>, D::Error> {
    Vec::deserialize(deserializer).map(Some)
}

/// Has serde read a type by `FromStr` and write it by `Display`.
macro_rules! as_text {
    ($type:ty $(, $($generics:tt)*)?) => {
        impl<'de, $($($generics)*)?> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::config::values::parse(deserializer)
            }
        }

        impl<$($($generics)*)?> serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}
pub(super) use as_text;

/// An enum that is written as one of a few words, in any case.
macro_rules! keywords {
    ($(#[$doc:meta])* pub enum $name:ident { $($(#[$attribute:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        pub(crate) enum $name {
            $($(#[$attribute])* #[cfg_attr(test, schemars(rename = $word))] $variant,)*
        }

        impl std::str::FromStr for $name {
            type Err = String;
            fn from_str(text: &str) -> Result<Self, String> {
                match text.to_ascii_lowercase().replace(['_', ' '], "-").as_str() {
                    $($word => Ok(Self::$variant),)*
                    _ => Err(format!("{text:?} is not one of {}", [$($word),*].join(", "))),
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str(match self { $(Self::$variant => $word,)* })
            }
        }

        $crate::config::values::as_text!($name);
    };
}
pub(super) use keywords;

/// Gives a wrapper the `Display` of what it wraps, and [`as_text!`].
macro_rules! wrapper {
    ($type:ty $(, $($generics:tt)*)?) => {
        impl<$($($generics)*)?> Display for $type {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
        as_text!($type $(, $($generics)*)?);
    };
}
pub(super) use wrapper;

/// A type of the standard library, read without the spaces around it.
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(transparent, inline))]
pub(super) struct Trimmed<T>(pub T);

impl<T: FromStr<Err: Display>> FromStr for Trimmed<T> {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|error| format!("{text:?}: {error}"))
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Trimmed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse(deserializer)
    }
}

pub(super) fn trimmed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Trimmed::deserialize(deserializer).map(|Trimmed(value)| value)
}

pub(super) fn trimmed_option<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    Ok(Option::deserialize(deserializer)?.map(|Trimmed(value)| value))
}

/// Reads `true` or `false`, also in quotes or as one of YAML's other words for them.
pub(super) fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    struct Flag;
    impl de::Visitor<'_> for Flag {
        type Value = bool;
        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("true or false")
        }
        fn visit_bool<E>(self, value: bool) -> Result<bool, E> {
            Ok(value)
        }
        fn visit_str<E: de::Error>(self, text: &str) -> Result<bool, E> {
            match &*text.trim().to_ascii_lowercase() {
                "true" | "yes" | "on" => Ok(true),
                "false" | "no" | "off" => Ok(false),
                _ => Err(E::custom(format!("{text:?} is not true or false"))),
            }
        }
    }
    deserializer.deserialize_any(Flag)
}

/// A whole number within limits.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Bounded<const MIN: u32, const MAX: u32>(pub u32);
wrapper!(Bounded<MIN, MAX>, const MIN: u32, const MAX: u32);

impl<const MIN: u32, const MAX: u32> FromStr for Bounded<MIN, MAX> {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.parse().ok().filter(|number| (MIN..=MAX).contains(number));
        number
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a whole number from {MIN} to {MAX}"))
    }
}

/// A TCP port other than 0.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Port(pub u16);
wrapper!(Port);

impl FromStr for Port {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().parse().ok().filter(|&port| port != 0);
        number.map(Self).ok_or_else(|| format!("{text:?} is not a port from 1 to 65535"))
    }
}

/// The name of a service or a source.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Name(String);
wrapper!(Name);

impl Name {
    /// A name that the code itself gives.
    pub(crate) fn fixed(name: &'static str) -> Self {
        Self(name.to_owned())
    }
}

impl FromStr for Name {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.chars().count() > 128 || text.contains(char::is_control) {
            return Err("a name has 1 to 128 characters, and no control character".to_owned());
        }
        Ok(Self(text.to_owned()))
    }
}

/// Ports from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct PortRange {
    pub first: u16,
    pub last: u16,
}
as_text!(PortRange);

impl PortRange {
    pub(crate) fn count(self) -> u16 {
        self.last - self.first + 1
    }
}

impl FromStr for PortRange {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text
            .split_once('-')
            .ok_or_else(|| format!("{text:?} is not a range, such as 1024-29999"))?;
        let (Port(first), Port(last)) = (first.parse()?, last.parse()?);
        if first > last {
            return Err(format!("the range {text:?} runs backwards"));
        }
        Ok(Self { first, last })
    }
}

impl Display for PortRange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}-{}", self.first, self.last)
    }
}

/// A duration with its unit.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Period(pub Duration);
as_text!(Period);

impl FromStr for Period {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let duration = humantime::parse_duration(text)
            .map_err(|_| format!("{text:?} is not a duration with a unit, such as 250ms or 2s"))?;
        if !(Duration::from_millis(10)..=Duration::from_hours(24)).contains(&duration) {
            return Err(format!("{text:?} is not between 10ms and 24h"));
        }
        Ok(Self(duration))
    }
}

impl Display for Period {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(formatter)
    }
}

/// A [`Period`], or `never`.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Limit {
    Never,
    After(Period),
}
as_text!(Limit);

impl FromStr for Limit {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("never") {
            Ok(Self::Never)
        } else {
            text.parse().map(Self::After)
        }
    }
}

impl Display for Limit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Never => formatter.write_str("never"),
            Self::After(period) => period.fmt(formatter),
        }
    }
}
