//! A JSON value as a CEL expression of type `dyn`, with what is known of it beforehand.

use std::collections::BTreeMap;
use std::ops::BitOr;
use std::rc::Rc;

use serde_json::Value as Json;

use super::code::{Code, call, code};
use super::logic::{FALSE, TRUE, Test};
use super::reads::FieldPath;
use super::schema::Schema;
use super::text::{Str, symbol};
use crate::policy::Relation;

/// A set of JSON types.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Types(u8);

pub(super) const NULL: Types = Types(1);
pub(super) const BOOL: Types = Types(2);
pub(super) const INT: Types = Types(4);
pub(super) const DOUBLE: Types = Types(8);
pub(super) const STRING: Types = Types(16);
pub(super) const LIST: Types = Types(32);
pub(super) const MAP: Types = Types(64);
pub(super) const NUMBER: Types = Types(4 | 8);
pub(super) const ANY: Types = Types(127);
pub(super) const TYPE_NAMES: [&str; 7] = [
    "null_type",
    "bool",
    "int",
    "double",
    "string",
    "list",
    "map",
];

/// Fields that no object has as a list, so far as a policy selects from them.
#[rustfmt::skip]
const ALWAYS_MAPS: [&str; 7] =
    ["metadata", "labels", "annotations", "spec", "template", "jobTemplate", "securityContext"];

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Some types, and the test for a value that has one of them.
type Arm<'a> = (Types, &'a dyn Fn(&Value) -> Test);

#[derive(Clone)]
pub(super) struct Value {
    pub(super) code: Code,
    pub(super) types: Types,
    /// The value itself, if it is a constant.
    pub(super) known: Option<Rc<Json>>,
    /// The same as an optional, if it is a field: empty where the field is missing.
    pub(super) optional: Option<Code>,
    /// For a field: where selecting from `optional` would meet a list, which is an error in CEL.
    meets_list: Test,
    pub(super) layout: Layout,
    /// The fields of the new object that it may be.
    pub(super) paths: Vec<FieldPath>,
    /// What it holds where it is a map or a list, if it comes from a built-in kind.
    pub(super) schema: Option<Schema>,
    /// Only a value with a `schema` has any but `Form::Other`.
    form: Form,
}

/// What else is known of a value's expression.
#[derive(Clone)]
enum Form {
    Other,
    /// A variable and some fields, which cost less to repeat than to name.
    Path,
    /// A list of these.
    Items(Rc<[Value]>),
    /// This value, which is not null, where the test holds. Elsewhere null.
    Nullable(Test, Rc<Value>),
}

/// How a CEL list differs from the JMESPath list that it stands for.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Layout {
    /// Kubernetes 1.30 cannot flatten a list, so its elements stay this many lists further down.
    pub(super) depth: usize,
    /// The same for those of its elements that are lists.
    pub(super) inner_depth: usize,
    /// Whether it, or a list in it, came from a map, which CEL walks in any order.
    pub(super) is_unordered: bool,
}

impl Value {
    /// `code` must have the type `dyn`.
    pub(super) fn new(code: Code, types: Types) -> Self {
        Self {
            code,
            types,
            known: None,
            optional: None,
            meets_list: FALSE,
            layout: Layout::default(),
            paths: Vec::new(),
            schema: None,
            form: Form::Other,
        }
    }

    pub(super) fn of_variable(code: Code, schema: Option<&Schema>) -> Self {
        Self {
            schema: schema.cloned(),
            form: schema.map_or(Form::Other, |_| Form::Path),
            ..Self::new(code, schema.map_or(ANY, |it| it.types))
        }
    }

    /// `code` is a variable, or a field of one.
    pub(super) fn of_path(code: Code, schema: Option<&Schema>) -> Self {
        let value = Self::of_variable(code, schema);
        match schema.is_some() && value.may_be(NULL) {
            true => value.non_null().or_null_unless(&!value.is(NULL)),
            false => value,
        }
    }

    /// For a list that is written out as `items`.
    pub(super) fn with_items(mut self, items: &[Self]) -> Self {
        self.schema = Schema::common(items.iter().map(Self::own_schema)).map(Schema::list_of);
        if self.schema.is_some() {
            self.form = Form::Items(items.into());
        }
        self
    }

    pub(super) fn items(&self) -> Option<&[Self]> {
        match &self.form {
            Form::Items(items) => Some(items),
            _ => None,
        }
    }

    pub(super) fn own_schema(&self) -> Option<Schema> {
        self.schema.clone().map(|it| it.with_types(self.types))
    }

    pub(super) fn is_path(&self) -> bool {
        matches!(self.form, Form::Path)
    }

    /// For use only where this is not null. Elsewhere its code may raise an error.
    pub(super) fn non_null(&self) -> Self {
        let mut value = match &self.form {
            Form::Nullable(_, inner) => Self::clone(inner),
            _ => self.clone(),
        };
        value.paths.clone_from(&self.paths);
        if value.schema.is_some() {
            value.types.0 &= !NULL.0;
        }
        value
    }

    pub(super) fn typed(code: &impl std::fmt::Display, types: Types) -> Self {
        Self::new(code!("dyn({code})"), types)
    }

    pub(super) fn null() -> Self {
        Self::literal(&Json::Null)
    }

    pub(super) fn literal(json: &Json) -> Self {
        let inner = |json| Self::literal(json).code;
        let (code, types) = match json {
            Json::Null => (code!("null"), NULL),
            Json::Bool(flag) => (code!("{flag}"), BOOL),
            Json::Number(number) if number.is_i64() => (code!("{number}"), INT),
            Json::Number(number) => (code!("{:?}", number.as_f64().unwrap_or(0.0)), DOUBLE),
            Json::String(text) => (Code::string(text), STRING),
            Json::Array(items) => (Code::list(items.iter().map(inner)), LIST),
            Json::Object(fields) => {
                let entry =
                    |(key, field): (&String, _)| code!("{}: {}", Code::string(key), inner(field));
                (
                    code!("{{{}}}", Code::join(fields.iter().map(entry), ", ")),
                    MAP,
                )
            }
        };
        Self {
            known: Some(Rc::new(json.clone())),
            ..Self::typed(&code, types)
        }
    }

    pub(super) fn map(fields: &BTreeMap<String, Self>) -> Self {
        let known = (fields.iter()).map(|(key, it)| Some((key, it.known.as_deref()?.clone())));
        if let Some(known) = known.collect::<Option<Json>>() {
            return Self::literal(&known);
        }
        let entries = (fields.iter()).map(|(key, it)| code!("{}: {}", Code::string(key), it.code));
        Self::typed(&code!("{{{}}}", Code::join(entries, ", ")), MAP)
    }

    pub(super) fn of_text(text: &Str) -> Self {
        match text {
            Str::Known(text) => Self::literal(&text.as_str().into()),
            Str::Computed(code) => Self::typed(code, STRING),
        }
    }

    pub(super) fn of_test(test: &Test) -> Self {
        match test {
            Test::Fixed(holds) => Self::literal(&Json::Bool(*holds)),
            _ => Self::typed(test, BOOL),
        }
    }

    /// A value from the same fields, given by another expression.
    pub(super) fn with_code(&self, code: Code) -> Self {
        Self {
            code,
            known: None,
            optional: None,
            schema: None,
            form: Form::Other,
            ..self.clone()
        }
    }

    /// The same, keeping what is known of its content.
    fn renamed(&self, code: Code) -> Self {
        Self {
            schema: self.schema.clone(),
            ..self.with_code(code)
        }
    }

    /// The same under a new loop variable.
    fn as_variable(&self, variable: &Code) -> Self {
        let mut bound = self.renamed(variable.clone());
        if bound.schema.is_some() {
            bound.form = Form::Path;
        }
        bound
    }

    pub(super) fn known_str(&self) -> Option<&str> {
        self.known.as_deref()?.as_str()
    }

    pub(super) fn known_list(&self) -> Option<&[Json]> {
        self.known.as_deref()?.as_array().map(Vec::as_slice)
    }

    /// For two values that are numbers.
    pub(super) fn compare_numbers(&self, relation: Relation, other: &Self) -> Test {
        code!("double({})", self.code).is(symbol(relation), code!("double({})", other.code))
    }

    pub(super) fn may_be(&self, types: Types) -> bool {
        self.types.0 & types.0 != 0
    }

    pub(super) fn is(&self, types: Types) -> Test {
        if let Form::Nullable(test, inner) = &self.form {
            return (test.clone()).choose(inner.is(types), (types.0 & NULL.0 != 0).into());
        }
        let any_of = |bits: u8| {
            let names = (0..)
                .zip(TYPE_NAMES)
                .filter(|(bit, _)| bits & (1 << bit) != 0);
            Test::any(names.map(|(bit, name)| match bit {
                0 => self.code.is("==", "null"),
                _ => code!("type({})", self.code).is("==", name),
            }))
        };
        let (wanted, others) = (self.types.0 & types.0, self.types.0 & !types.0);
        if wanted.count_ones() <= others.count_ones() {
            any_of(wanted)
        } else {
            !any_of(others)
        }
    }

    /// The test of the first arm whose types this has, or false.
    pub(super) fn by_type(&self, arms: &[Arm]) -> Test {
        self.bind(|value| {
            let (mut rest, mut branches) = (value.clone(), Vec::new());
            for (types, arm) in arms {
                if rest.may_be(*types) {
                    let mut narrowed = rest.clone();
                    narrowed.types.0 &= types.0;
                    branches.push((rest.is(*types), arm(&narrowed)));
                    rest.types.0 &= !types.0;
                }
            }
            (branches.into_iter()).rfold(FALSE, |otherwise, (test, then)| {
                test.choose(then, otherwise)
            })
        })
    }

    pub(super) fn bind(&self, mut test: impl FnMut(&Self) -> Test) -> Test {
        self.bind_with(&mut test)
    }

    fn bind_with(&self, test: &mut dyn FnMut(&Self) -> Test) -> Test {
        match &self.form {
            Form::Nullable(is_set, _) => {
                (is_set.clone()).choose(self.non_null().bind_with(test), test(&Self::null()))
            }
            Form::Path => test(self),
            _ if self.known.is_some() => test(self),
            _ => self.code.bind(|bound| test(&self.as_variable(bound))),
        }
    }

    /// A value made from this one, which is written out and evaluated only once.
    pub(super) fn then(&self, mut make: impl FnMut(&Self) -> Self) -> Self {
        self.then_with(&mut make)
    }

    fn then_with(&self, make: &mut dyn FnMut(&Self) -> Self) -> Self {
        if let Form::Nullable(is_set, _) = &self.form {
            let (then, otherwise) = (self.non_null().then_with(make), make(&Self::null()));
            if !otherwise.may_be(LIST) || then.layout.inner_depth == otherwise.layout.inner_depth {
                return Self::choose(is_set, &then, &otherwise);
            }
        }
        if self.known.is_some() || self.code.is_short() || self.is_path() || self.items().is_some()
        {
            return make(self);
        }
        let variable = Code::fresh();
        let made = make(&self.as_variable(&variable));
        if made.known.is_some() {
            return made;
        }
        if let Some(code) = self.code.inlined(&variable, &made.code) {
            return made.renamed(code);
        }
        let (body, is_unknown) = made.code.split();
        let mapped = code!("[{}].map({variable}, {body})[0]", self.code).part();
        made.renamed(mapped.unknown_if(self.code.split().0.named(&variable, is_unknown)))
    }

    /// Both sides must have the same `inner_depth`, if both are lists with elements.
    pub(super) fn choose(test: &Test, then: &Self, otherwise: &Self) -> Self {
        match *test {
            TRUE => return then.clone(),
            FALSE => return otherwise.clone(),
            _ => {}
        }
        let is_empty =
            |it: &Self| it.types == NULL || it.known_list().is_some_and(<[Json]>::is_empty);
        let sides = [then, otherwise].into_iter().filter(|it| !is_empty(it));
        let schema = Schema::common(sides.map(Self::own_schema));
        let nullable = |test: Test, value: &Self| {
            let is_plain = test.is_exact() && value.code.split().1 == FALSE;
            let is_set = !value.is(NULL);
            let is_cheap = is_set == TRUE || matches!(value.form, Form::Nullable(..));
            match schema.is_some() && is_plain && is_cheap {
                true => Form::Nullable(test & is_set, Rc::new(value.non_null())),
                false => Form::Other,
            }
        };
        let form = match (then.types, otherwise.types) {
            (_, NULL) => nullable(test.clone(), then),
            (NULL, _) => nullable(!test.clone(), otherwise),
            _ => Form::Other,
        };
        let (own, other) = (then.layout, otherwise.layout);
        let depth = own.depth.max(other.depth);
        Self {
            layout: Layout {
                depth,
                inner_depth: own.inner_depth.max(other.inner_depth),
                is_unordered: own.is_unordered || other.is_unordered,
            },
            paths: FieldPath::union([then, otherwise]),
            schema,
            form,
            ..Self::new(
                test.pick(then.deepened(depth).code, otherwise.deepened(depth).code),
                then.types | otherwise.types,
            )
        }
    }

    pub(super) fn or_null_unless(&self, test: &Test) -> Self {
        Self::choose(test, self, &Self::null())
    }

    /// Null where it is missing, or this is no map.
    pub(super) fn select(&self, name: &str) -> Self {
        let mut field = self.field(name);
        if field.optional.is_some() {
            let is_list = |value: &Self| value.is(LIST);
            let above = self
                .optional
                .as_ref()
                .map_or_else(|| is_list(self), |_| self.meets_list.clone());
            field.meets_list =
                above.clone() | Test::from(!ALWAYS_MAPS.contains(&name)) & is_list(&field);
            field.code = above.pick(code!("dyn(null)"), field.code);
        }
        field
    }

    /// The same, but an error if this is a list.
    pub(super) fn field(&self, name: &str) -> Self {
        let mut field = match &self.known {
            Some(json) => Self::literal(json.get(name).unwrap_or(&Json::Null)),
            None if !self.may_be(MAP) => Self::null(),
            None if let Some((is_there, field)) = self.property(name) => {
                field.or_null_unless(&is_there)
            }
            None => Self::of_optional(self.optional.as_ref().unwrap_or(&self.code).maybe(name)),
        };
        field.paths = self.paths.iter().map(|path| path.child(name)).collect();
        field
    }

    /// Where a field of the schema is there, and its value there.
    fn property(&self, name: &str) -> Option<(Test, Self)> {
        let (property, map) = (self.schema.as_ref()?.property(name)?, self.non_null());
        let (is_there, code) = map.code.member(name);
        let is_there = !self.is(NULL) & (Test::from(property.is_always_there) | is_there);
        (map.types == MAP && map.is_path())
            .then(|| (is_there, Self::of_path(code, Some(&property.schema))))
    }

    pub(super) fn of_optional(optional: Code) -> Self {
        Self {
            optional: Some(optional.clone()),
            ..Self::new(code!("{optional}.orValue(dyn(null))"), ANY)
        }
    }

    pub(super) fn has(&self, name: &str) -> Test {
        if let Some((is_there, _)) = self.property(name) {
            return is_there;
        }
        match (&self.known, self.field(name).optional) {
            (Some(json), _) => json.get(name).is_some().into(),
            (None, Some(optional)) => call!("{optional}.hasValue()"),
            (None, None) => FALSE,
        }
    }

    /// Whether this map has a key for which `test`, given the key and its value, holds.
    pub(super) fn any_entry(&self, mut test: impl FnMut(&Str, &Self) -> Test) -> Test {
        if let Some(json) = &self.known {
            let entries = json.as_object().into_iter().flatten();
            return Test::any(
                entries.map(|(key, field)| test(&key.as_str().into(), &Self::literal(field))),
            );
        }
        let (map, entry) = (
            self.non_null(),
            self.schema.as_ref().and_then(Schema::entry),
        );
        map.code.any(|key| {
            let field = Self::of_path(code!("{}[{key}]", map.code), entry);
            test(&Str::Computed(key.clone()), &field)
        })
    }

    /// For a value that is a string.
    pub(super) fn text(&self) -> Str {
        self.known_str()
            .map_or_else(|| Str::Computed(self.code.clone()), Str::from)
    }

    /// For a value that is a scalar, and not null.
    pub(super) fn scalar_text(&self) -> Str {
        match self.types {
            STRING => self.text(),
            _ => Str::Computed(code!("string({})", self.code)),
        }
    }

    /// A scalar as text, with `null` for null. Other types, and floats, are unknown.
    pub(super) fn as_text(&self, null: &str) -> Str {
        match self.known.as_deref() {
            Some(Json::Null) => return null.into(),
            // Go and CEL print a fraction of this size alike.
            Some(plain)
                if self.may_be(BOOL | INT)
                    || plain
                        .as_f64()
                        .is_some_and(|it| it.fract() != 0.0 && (1e-4..1e6).contains(&it.abs())) =>
            {
                return Str::Known(plain.to_string());
            }
            _ if self.types == STRING => return self.text(),
            // The server refuses a conversion that it can see will fail.
            Some(_) => return Str::Computed(code!("string({})", Code::unknown())),
            None => {}
        }
        let text = self.then(|value| {
            let text = value
                .scalar_text()
                .code()
                .unknown_if(value.is(DOUBLE | LIST | MAP));
            let text = value.is(NULL).pick(Code::string(null), text);
            Self::new(text, STRING)
        });
        Str::Computed(text.code)
    }

    /// JMESPath's truth: all but null, false and what is empty.
    pub(super) fn is_truthy(&self) -> Test {
        match self.known.as_deref() {
            Some(Json::Null | Json::Bool(false)) => FALSE,
            Some(Json::String(text)) => (!text.is_empty()).into(),
            Some(Json::Array(items)) => (!items.is_empty()).into(),
            Some(Json::Object(fields)) => (!fields.is_empty()).into(),
            Some(_) => TRUE,
            None if let Form::Nullable(..) = self.form => self.bind(Self::is_truthy),
            None if self.types == STRING => self.code.is("!=", "''"),
            None if self.layout.depth > 0 => self.bind(|value| {
                let mut other = value.clone();
                other.layout = Layout::default();
                value
                    .is(LIST)
                    .choose(value.any(|_| TRUE), other.is_truthy())
            }),
            None if self.types == LIST => self.code.is("!=", "[]"),
            None if self.types == BOOL => self.code.is("==", true),
            None => {
                let falsy = "[dyn(null), dyn(false), dyn(''), dyn([]), dyn({})]";
                !self.code.is("in", falsy)
            }
        }
    }
}
