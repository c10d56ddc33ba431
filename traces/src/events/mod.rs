//! Raw events as collectors report them, and how they are laid out in columns.

pub(crate) mod columns;
pub mod kinds;
mod sink;

pub use kinds::{Event, TextId};
pub use sink::Sink;

/// An enumeration of events, each kind of which has a number and a row of fields.
pub(crate) trait Kinds: Sized {
    /// How many fields this kind has. `None` if it is not one of these.
    fn width(kind: u16) -> Option<usize>;

    /// Gives `take` the number of this event's kind, and its fields.
    fn encode<T>(self, take: impl FnOnce(u16, &[u64]) -> T) -> T;

    /// Gives `take` the first `count` events of these columns.
    fn decode(kind: u16, count: usize, columns: &[impl AsRef<[u64]>], take: impl FnMut(Self));
}

/// Declares a struct for each kind, and an enumeration of them all.
macro_rules! declare {
    (
        enum $all:ident;
        $($(#[$doc:meta])* $number:literal $kind:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*
    ) => {
        $(
            $(#[$doc])*
            #[derive(Debug, Default, Clone, Copy, PartialEq)]
            pub struct $kind { $($(#[$field_doc])* pub $field: $type,)* }

            impl $kind {
                pub const KIND: u16 = $number;
            }

            impl From<$kind> for $all {
                fn from(event: $kind) -> Self {
                    Self::$kind(event)
                }
            }
        )*

        #[derive(Debug, Clone, Copy, PartialEq)]
        pub enum $all { $($kind($kind),)* }

        impl $crate::events::Kinds for $all {
            fn width(kind: u16) -> Option<usize> {
                match kind {
                    $($kind::KIND => Some([$(stringify!($field)),*].len()),)*
                    _ => None,
                }
            }

            #[inline]
            fn encode<T>(self, take: impl FnOnce(u16, &[u64]) -> T) -> T {
                use $crate::events::columns::Cell;
                match self {
                    $(Self::$kind(event) => take($number, &[$(event.$field.encode()),*]),)*
                }
            }

            #[inline]
            fn decode(number: u16, count: usize, columns: &[impl AsRef<[u64]>], mut take: impl FnMut(Self)) {
                use $crate::events::columns::Cell;
                let mut columns = columns.iter().map(|column| &column.as_ref()[..count]);
                match number {
                    $($number => {
                        $(let Some($field) = columns.next() else { return };)*
                        for row in 0..count {
                            take(Self::$kind($kind { $($field: Cell::decode($field[row]),)* }));
                        }
                    })*
                    _ => {}
                }
            }
        }
    };
}
pub(crate) use declare;
