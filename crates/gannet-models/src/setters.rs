//! The builder methods of option structs.

/// A method for each of these fields, which sets it.
macro_rules! setters {
    ($($name:ident: $type:ty),*) => {$(
        #[doc = concat!("Sets [`", stringify!($name), "`](Self#structfield.", stringify!($name), ").")]
        #[must_use]
        pub fn $name(self, $name: $type) -> Self {
            Self { $name, ..self }
        }
    )*};
}

/// Likewise for fields that are an `Option` of these types. A method takes the value, or an `Option` of it.
macro_rules! optional_setters {
    ($($name:ident: $type:ty),*) => {$(
        #[doc = concat!("Sets [`", stringify!($name), "`](Self#structfield.", stringify!($name), ").")]
        #[must_use]
        pub fn $name(self, $name: impl Into<Option<$type>>) -> Self {
            Self { $name: $name.into(), ..self }
        }
    )*};
}
