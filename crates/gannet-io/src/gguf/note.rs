//! The values of a file's notes.

use std::fmt;

/// Defines the enum from each number's code in a file, its variant and its type.
macro_rules! notes {
    ($($code:literal $variant:ident $type:ident),*) => {
        /// A note in a GGUF file. Programs that read one insist on its very type.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub enum GgufNote {
            $(#[doc = concat!("A number as `", stringify!($type), "`.")] $variant($type),)*
            /// True or false.
            Bool(bool),
            /// A text.
            Text(String),
            /// Notes of one type.
            List(Vec<GgufNote>),
        }

        impl GgufNote {
            pub(super) fn code(&self) -> u32 {
                match self {
                    $(Self::$variant(_) => $code,)*
                    Self::Bool(_) => BOOL,
                    Self::Text(_) => TEXT,
                    Self::List(_) => LIST,
                }
            }

            /// The size of the number with this code, and what reads it from the start of some bytes.
            pub(super) fn number_with(code: u32) -> Option<(usize, fn([u8; 8]) -> Self)> {
                match code {
                    $($code => Some((size_of::<$type>(), |bytes| {
                        Self::$variant($type::from_le_bytes(std::array::from_fn(|at| bytes[at])))
                    })),)*
                    _ => None,
                }
            }

            /// Appends it as a file has it, without its code. False if a list mixes types.
            pub(super) fn encode(&self, file: &mut Vec<u8>) -> bool {
                match self {
                    $(Self::$variant(number) => file.extend(number.to_le_bytes()),)*
                    Self::Bool(flag) => file.push((*flag).into()),
                    Self::Text(text) => encode_text(text, file),
                    Self::List(items) => {
                        let code = items.first().map_or(TEXT, Self::code);
                        file.extend(code.to_le_bytes());
                        file.extend((items.len() as u64).to_le_bytes());
                        return items.iter().all(|item| item.code() == code && item.encode(file));
                    }
                }
                true
            }
        }

        /// A text stands as it is, but in a list it is quoted as in JSON.
        impl fmt::Display for GgufNote {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(number) => write!(f, "{number:?}"),)*
                    Self::Bool(flag) => write!(f, "{flag}"),
                    Self::Text(text) => f.write_str(text),
                    Self::List(items) => write_list(items, f),
                }
            }
        }
    };
}

notes!(0 U8 u8, 1 I8 i8, 2 U16 u16, 3 I16 i16, 4 U32 u32, 5 I32 i32, 6 F32 f32, 10 U64 u64, 11 I64 i64, 12 F64 f64);

pub(super) const BOOL: u32 = 7;
pub(super) const TEXT: u32 = 8;
pub(super) const LIST: u32 = 9;

pub(super) fn encode_text(text: &str, file: &mut Vec<u8>) {
    file.extend((text.len() as u64).to_le_bytes());
    file.extend(text.as_bytes());
}

fn write_list(items: &[GgufNote], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.write_str("[")?;
    for (index, item) in items.iter().enumerate() {
        let comma = if index > 0 { ", " } else { "" };
        match item {
            GgufNote::Text(text) => write!(f, "{comma}{}", serde_json::Value::from(&**text))?,
            other => write!(f, "{comma}{other}")?,
        }
    }
    f.write_str("]")
}

impl GgufNote {
    /// Its value, if it is an integer of any type that `i64` holds.
    pub fn as_integer(&self) -> Option<i64> {
        Some(match *self {
            Self::U8(number) => number.into(),
            Self::I8(number) => number.into(),
            Self::U16(number) => number.into(),
            Self::I16(number) => number.into(),
            Self::U32(number) => number.into(),
            Self::I32(number) => number.into(),
            Self::U64(number) => number.try_into().ok()?,
            Self::I64(number) => number,
            _ => return None,
        })
    }
}
