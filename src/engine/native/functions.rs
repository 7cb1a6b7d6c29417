//! The JMESPath functions that have an equivalent in the API server's CEL.

use serde_json::Value as Json;

use super::code::{Code, FALSE, Test, call, code};
use super::jmespath::{either, try_then};
use super::scope::{Faults, Found, Translated};
use super::text::Str;
use super::value::{INT, LIST, MAP, NULL, NUMBER, STRING, Types, Value};

pub(super) fn call(name: &str, arguments: &[Value]) -> Translated {
    let takes = |types: &[Types], value: Value| {
        let fits = arguments
            .iter()
            .zip(types)
            .map(|(argument, types)| argument.bind(|it| it.is(*types)));
        refusing(!Test::all(fits), value)
    };
    let on_texts = |value: Value| takes(&[STRING; 3], value);
    let string = |code: Code| Value::typed(&code, STRING);
    Ok(match (name, arguments) {
        ("length", [value]) => takes(&[STRING | LIST | MAP], length(value)),
        ("keys", [map]) => {
            let key = Code::fresh();
            takes(&[MAP], unordered(&code!("{}.map({key}, {key})", map.code)))
        }
        ("values", [map]) => takes(&[MAP], map.then(values)),
        ("contains", [holder, wanted]) if holder.element().is_comparable_to(wanted) => {
            takes(&[STRING | LIST], Value::of_test(&contains(holder, wanted)))
        }
        ("starts_with", [text, start]) => on_texts(Value::of_test(&call!(
            "{}.startsWith({})",
            text.code,
            start.code
        ))),
        ("ends_with", [text, end]) => on_texts(Value::of_test(&call!(
            "{}.endsWith({})",
            text.code,
            end.code
        ))),
        ("to_upper", [text]) => on_texts(recased(text, "upperAscii")),
        ("to_lower", [text]) => on_texts(recased(text, "lowerAscii")),
        ("replace_all", [text, old, new]) if is_filled(old) => on_texts(string(code!(
            "{}.replace({}, {})",
            text.code,
            old.code,
            new.code
        ))),
        ("split", [text, separator]) if is_filled(separator) => on_texts(Value::typed(
            &code!("{}.split({})", text.code, separator.code),
            LIST,
        )),
        ("regex_match", [regex, text]) if is_filled(regex) => {
            let fits = call!("{}.matches({})", as_text(text).code(), regex.text().code());
            takes(&[STRING, STRING | NUMBER], Value::of_test(&fits))
        }
        ("pattern_match", [pattern, text]) => {
            let fits = pattern
                .text()
                .bind(|pattern| pattern.covers(&as_text(text)));
            takes(&[STRING, STRING | NUMBER], Value::of_test(&fits))
        }
        ("to_string", [value]) => Value::of_text(&value.as_text("null")).into(),
        ("to_array", [value]) => {
            let wrap = |value: &Value| {
                let mut single = value.clone();
                single.layout = Default::default();
                either(&value.is(LIST), value, &Value::list(&[single])?)
            };
            let mut list = try_then(value, wrap)?;
            list.types = LIST;
            list.into()
        }
        ("not_null", _) => {
            let first =
                |rest: Value, value| try_then(value, |value| either(&value.is(NULL), &rest, value));
            arguments.iter().try_rfold(Value::null(), first)?.into()
        }
        ("sort", [list]) => {
            let is_all = |list: &Value, types| list.all(|element| element.is(types));
            let sorts =
                list.bind(|list| list.is(LIST) & (is_all(list, STRING) | is_all(list, NUMBER)));
            let mut sorted = list.spelt(list.code.clone());
            sorted.layout.is_unordered = true;
            refusing(!sorts, sorted)
        }
        _ => return Err(format!("it calls `{name}` in a way that CEL cannot follow").into()),
    })
}

fn refusing(refused: Test, value: Value) -> Found {
    let faults = Faults {
        refused,
        ..Faults::NONE
    };
    Found { value, faults }
}

fn is_filled(text: &Value) -> bool {
    (text.known.as_deref().and_then(Json::as_str)).is_some_and(|text| !text.is_empty())
}

fn unordered(list: &Code) -> Value {
    let mut list = Value::typed(list, LIST);
    list.layout.is_unordered = true;
    list
}

pub(super) fn values(map: &Value) -> Value {
    let key = Code::fresh();
    unordered(&code!("{0}.map({key}, {0}[{key}])", map.code))
}

fn length(value: &Value) -> Value {
    let size = |value: &Value| Value::typed(&code!("size({})", value.code), INT);
    match value.layout.depth {
        0 => size(value),
        _ => value.then(|value| Value::choose(&value.is(LIST), &value.length(), &size(value))),
    }
}

fn contains(holder: &Value, wanted: &Value) -> Test {
    wanted.bind(|wanted| {
        let in_text = |text: &Value| match wanted.is(STRING) {
            FALSE => FALSE,
            is_text => is_text & call!("{}.contains({})", text.code, wanted.code),
        };
        let in_list = |list: &Value| list.any(|element| element.code.is("==", &wanted.code));
        holder.by_type(&[(STRING, &in_text), (LIST, &in_list)])
    })
}

/// CEL changes the case of ASCII letters only.
fn recased(text: &Value, method: &str) -> Value {
    text.then(|text| {
        let is_ascii = text.text().matches("^[[:ascii:]]*$");
        let recased = is_ascii.pick(code!("dyn({}.{method}())", text.code), Code::unknown());
        Value::new(recased, STRING)
    })
}

/// A number becomes text at the precision of a 32-bit float, which small integers keep.
fn as_text(value: &Value) -> Str {
    if !value.may_be(NUMBER) {
        return value.text();
    }
    let text = value.then(|value| {
        let is_small = value.is(INT) & value.code.is("<", 1 << 24) & value.code.is(">", -(1 << 24));
        Value::new(
            is_small.pick(code!("dyn(string({}))", value.code), value.code.clone()),
            STRING,
        )
    });
    text.text()
}
