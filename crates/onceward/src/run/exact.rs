//! An encoding of any serde value that keeps what JSON loses.
//!
//! JSON writes `null` for `None`, `Some(None)` and infinity alike, and writes a `HashSet` in a new
//! order each time. This encoding is only ever compared, never decoded. Its form for requests goes
//! into fingerprints, so that form is frozen; docs/format.md spells it out.

use std::any::type_name;
use std::collections::BTreeSet;

use onceward_core::json::{self, NullMembers};
use serde::Serialize;
use serde::ser::{self, Serializer};
use serde_json::{Error, Result};

/// Collections whose equal values can list their items in different orders. serde does not mark
/// them, so they are known by name.
const UNORDERED: [&str; 3] = ["HashSet", "BinaryHeap", "IndexSet"];
/// The struct that `serde_json::value::RawValue` serializes as.
const RAW_JSON: &str = "$serde_json::private::RawValue";

/// The encoding of a request, unless its JSON already says all there is to say, and the name of its
/// type. A tuple, a list or a map has the names of the outermost types in it, if there are any.
pub(super) fn of_request(
    request: &(impl Serialize + ?Sized),
) -> Result<(Option<Vec<u8>>, Option<String>)> {
    let encoder = Encoder::run(request, Purpose::Request)?;
    let name = Vec::from_iter(encoder.outermost_names).join(", ");
    Ok((encoder.json_is_ambiguous.then_some(encoder.bytes), Some(name).filter(|it| !it.is_empty())))
}

/// Whether a result and its decoded copy look the same to serde.
pub(super) fn same_result<T: Serialize>(result: &T, decoded: &T) -> Result<bool> {
    let same = |purpose| -> Result<bool> {
        Ok(Encoder::run(result, purpose)?.bytes == Encoder::run(decoded, purpose)?.bytes)
    };
    // JSON keeps the order of a list, so a list that comes back reordered is a set of some kind.
    Ok(same(Purpose::Result)? || same(Purpose::ResultInAnyOrder)?)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// Names of types and widths of numbers do not count, so that a deploy may change them.
    Request,
    Result,
    ResultInAnyOrder,
}

/// What JSON writes for a value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum InJson {
    Null,
    Other,
}

struct Encoder {
    bytes: Vec<u8>,
    purpose: Purpose,
    /// Whether another value could have the same JSON, or this one another JSON.
    json_is_ambiguous: bool,
    outermost_names: BTreeSet<&'static str>,
    /// How many named types enclose the value that is being written.
    named_depth: usize,
}

impl Encoder {
    fn run(value: &(impl Serialize + ?Sized), purpose: Purpose) -> Result<Self> {
        let (bytes, outermost_names) = (Vec::new(), BTreeSet::new());
        let mut encoder =
            Self { bytes, purpose, json_is_ambiguous: false, outermost_names, named_depth: 0 };
        value.serialize(&mut encoder)?;
        Ok(encoder)
    }

    fn write(&mut self, tag: u8, contents: &[u8]) -> Result<InJson> {
        self.bytes.push(tag);
        self.bytes.extend((contents.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(contents);
        Ok(InJson::Other)
    }

    /// The type tells the variants of an untagged enum apart.
    fn typed(&mut self, name: &str) -> &mut Self {
        if self.purpose != Purpose::Request {
            self.bytes.extend(name.bytes().chain([b':']));
        }
        self
    }

    /// The same for a type of the caller's own. serde_json's private ones start with `$`.
    fn named(&mut self, name: &'static str) -> &mut Self {
        if self.named_depth == 0 && self.purpose == Purpose::Request && !name.starts_with('$') {
            self.outermost_names.insert(name);
        }
        self.typed(name)
    }

    /// Writes the one value inside a named type.
    fn inside<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> T {
        self.named_depth += 1;
        let written = write(self);
        self.named_depth -= 1;
        written
    }

    /// Opens the contents of a named type.
    fn open_inside(&mut self, kind: Kind) -> Result<Compound<'_>> {
        let compound = self.open(kind)?;
        compound.encoder.named_depth += 1;
        Ok(compound)
    }

    fn null(&mut self, tag: u8) -> Result<InJson> {
        self.bytes.push(tag);
        Ok(InJson::Null)
    }

    fn float(&mut self, value: f64) -> Result<InJson> {
        let is_equal_to_zero = value == 0.0 && self.purpose == Purpose::Request;
        let value = if value.is_nan() { f64::NAN } else { value };
        let bits = if is_equal_to_zero { 0 } else { value.to_bits() };
        self.write(b'd', &bits.to_le_bytes())?;
        self.json_is_ambiguous |= !value.is_finite();
        Ok(if value.is_finite() { InJson::Other } else { InJson::Null })
    }

    /// Writes a value whose presence JSON hides if it is `null`.
    fn wrapped(&mut self, value: &(impl Serialize + ?Sized)) -> Result<InJson> {
        let in_json = value.serialize(&mut *self)?;
        self.json_is_ambiguous |= in_json == InJson::Null;
        Ok(in_json)
    }

    fn variant(&mut self, name: &'static str, variant: &str) -> Result<&mut Self> {
        self.named(name).write(b'v', variant.as_bytes())?;
        Ok(self)
    }

    fn open(&mut self, kind: Kind) -> Result<Compound<'_>> {
        self.bytes.push(if matches!(kind, Kind::List | Kind::Set) { b'[' } else { b'{' });
        Ok(Compound {
            item_start: self.bytes.len(),
            outer_named_depth: self.named_depth,
            encoder: self,
            kind,
            sorted_starts: Vec::new(),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    List,
    Set,
    Map,
    Struct,
    RawJson,
}

struct Compound<'a> {
    encoder: &'a mut Encoder,
    kind: Kind,
    item_start: usize,
    outer_named_depth: usize,
    /// Where each item starts, if the items are to be sorted.
    sorted_starts: Vec<usize>,
}

impl Compound<'_> {
    fn end_item(&mut self) {
        if self.kind != Kind::List || self.encoder.purpose == Purpose::ResultInAnyOrder {
            self.sorted_starts.push(self.item_start);
        }
        self.item_start = self.encoder.bytes.len();
    }

    fn element(&mut self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        value.serialize(&mut *self.encoder).map(|_| self.end_item())
    }

    fn key(&mut self, key: &(impl Serialize + ?Sized)) -> Result<()> {
        key.serialize(&mut *self.encoder).map(drop)
    }

    /// A field that is `None` is left out, so that a deploy may add one.
    fn value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        let is_optional_field = self.kind == Kind::Struct && outer_type::<T>() == "Option";
        let value_start = self.encoder.bytes.len();
        let in_json = value.serialize(&mut *self.encoder)?;
        if is_optional_field && self.encoder.bytes[value_start..] == *b"n" {
            self.encoder.bytes.truncate(self.item_start);
        } else {
            self.encoder.json_is_ambiguous |= in_json == InJson::Null;
            self.end_item();
        }
        Ok(())
    }

    fn field(&mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Result<()> {
        if self.kind != Kind::RawJson {
            return self.key(name).and_then(|()| self.value(value));
        }
        let text: String = serde_json::from_value(serde_json::to_value(value)?)?;
        let [whole, without_nulls] = [NullMembers::Keep, NullMembers::Omit]
            .map(|nulls| json::canonical(text.as_bytes(), nulls));
        self.encoder.json_is_ambiguous |= whole != without_nulls || text == "null";
        self.encoder.write(b'j', whole.as_deref().unwrap_or(text.as_bytes())).map(drop)
    }

    fn close(self) -> Result<InJson> {
        let Self { encoder, kind, sorted_starts: starts, item_start: end, outer_named_depth } =
            self;
        encoder.named_depth = outer_named_depth;
        if let [first, _, ..] = starts[..] {
            let ends = starts[1..].iter().chain([&end]);
            let mut items: Vec<_> =
                starts.iter().zip(ends).map(|(&a, &b)| &encoder.bytes[a..b]).collect();
            items.sort_unstable();
            let sorted = items.concat();
            encoder.bytes[first..].copy_from_slice(&sorted);
            encoder.json_is_ambiguous |= kind == Kind::Set;
        }
        encoder.bytes.push(b')');
        Ok(InJson::Other)
    }
}

/// `HashSet` for `&std::collections::HashSet<u8>`.
fn outer_type<T: ?Sized>() -> &'static str {
    let path = type_name::<T>().split('<').next().unwrap_or_default();
    // The path of a slice, array or tuple is that of one of its items.
    if path.contains(['[', '(']) { "" } else { path.rsplit("::").next().unwrap_or_default() }
}

macro_rules! integers {
    ($($method:ident($type:ty)),*) => {$(
        fn $method(self, value: $type) -> Result<InJson> {
            let bytes = (value as i128).to_le_bytes();
            let significant = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
            let tag = if value > 0 { b'+' } else { b'-' };
            self.typed(stringify!($type)).write(tag, &bytes[..significant])
        }
    )*};
}

impl<'a> Serializer for &'a mut Encoder {
    type Ok = InJson;
    type Error = Error;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Compound<'a>;
    type SerializeStructVariant = Compound<'a>;

    integers!(serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64));
    integers!(serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64));
    integers!(serialize_i128(i128), serialize_u128(u128));

    fn serialize_bool(self, value: bool) -> Result<InJson> {
        self.write(b'!', &[value.into()])
    }

    fn serialize_f32(self, value: f32) -> Result<InJson> {
        self.typed("f32").float(value.into())
    }

    fn serialize_f64(self, value: f64) -> Result<InJson> {
        self.float(value)
    }

    fn serialize_char(self, value: char) -> Result<InJson> {
        self.typed("char").serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_str(self, value: &str) -> Result<InJson> {
        self.write(b's', value.as_bytes())
    }

    fn serialize_bytes(self, value: &[u8]) -> Result<InJson> {
        self.write(b'b', value)
    }

    fn serialize_none(self) -> Result<InJson> {
        self.null(b'n')
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<InJson> {
        self.bytes.push(b'?');
        self.wrapped(value)
    }

    fn serialize_unit(self) -> Result<InJson> {
        self.null(b'u')
    }

    fn serialize_unit_struct(self, name: &'static str) -> Result<InJson> {
        self.named(name).serialize_unit()
    }

    fn serialize_unit_variant(self, name: &'static str, _: u32, variant: &str) -> Result<InJson> {
        self.variant(name, variant)?.serialize_unit().and(Ok(InJson::Other))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result<InJson> {
        self.named(name).inside(|this| value.serialize(this))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result<InJson> {
        self.variant(name, variant)?.inside(|this| this.wrapped(value)).and(Ok(InJson::Other))
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<InJson> {
        let kind = if UNORDERED.contains(&outer_type::<I>()) { Kind::Set } else { Kind::List };
        let mut compound = self.open(kind)?;
        items.into_iter().try_for_each(|item| compound.element(&item))?;
        compound.close()
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Compound<'a>> {
        self.open(Kind::List)
    }

    fn serialize_tuple(self, _: usize) -> Result<Compound<'a>> {
        self.open(Kind::List)
    }

    fn serialize_tuple_struct(self, name: &'static str, _: usize) -> Result<Compound<'a>> {
        self.named(name).open_inside(Kind::List)
    }

    fn serialize_tuple_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Compound<'a>> {
        self.variant(name, variant)?.open_inside(Kind::List)
    }

    fn collect_map<K: Serialize, V: Serialize, I>(self, entries: I) -> Result<InJson>
    where
        I: IntoIterator<Item = (K, V)>,
    {
        let mut compound = self.open(Kind::Map)?;
        for (key, value) in entries {
            compound.key(&key).and_then(|()| compound.value(&value))?;
        }
        compound.close()
    }

    /// A struct with a flattened field arrives as a map of unknown length.
    fn serialize_map(self, length: Option<usize>) -> Result<Compound<'a>> {
        self.open(if length.is_some() { Kind::Map } else { Kind::Struct })
    }

    fn serialize_struct(self, name: &'static str, _: usize) -> Result<Compound<'a>> {
        self.named(name).open_inside(if name == RAW_JSON { Kind::RawJson } else { Kind::Struct })
    }

    fn serialize_struct_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Compound<'a>> {
        self.variant(name, variant)?.open_inside(Kind::Struct)
    }
}

macro_rules! compounds {
    ($($trait:ident { $($method:ident($($name:ident)?) => $own:ident),* })*) => {$(
        impl ser::$trait for Compound<'_> {
            type Ok = InJson;
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result<()> {
                self.$own($($name,)? value)
            })*

            fn end(self) -> Result<InJson> {
                self.close()
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() => element }
    SerializeTuple { serialize_element() => element }
    SerializeTupleStruct { serialize_field() => element }
    SerializeTupleVariant { serialize_field() => element }
    SerializeMap { serialize_key() => key, serialize_value() => value }
    SerializeStruct { serialize_field(name) => field }
    SerializeStructVariant { serialize_field(name) => field }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, BinaryHeap, HashSet};

    use super::{UNORDERED, outer_type};

    /// Rust does not promise the text of `type_name`, and stored fingerprints depend on it.
    #[test]
    fn the_compiler_names_unordered_collections_as_stored_fingerprints_need() {
        struct IndexSet<T>(T);
        let unordered = [
            outer_type::<&HashSet<u8>>(),
            outer_type::<&BinaryHeap<Vec<u8>>>(),
            outer_type::<&&IndexSet<String>>(),
        ];
        assert_eq!(unordered, UNORDERED);
        let ordered = [
            outer_type::<&Vec<HashSet<u8>>>(),
            outer_type::<&BTreeSet<u8>>(),
            outer_type::<&[HashSet<u8>]>(),
            outer_type::<(u8, HashSet<u8>)>(),
        ];
        assert_eq!(ordered, ["Vec", "BTreeSet", "", ""]);
    }
}
