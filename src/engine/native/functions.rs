//! The JMESPath functions that have an equivalent in the API server's CEL.

use super::code::{Code, call, code};
use super::jmespath::{either, try_then};
use super::logic::{FALSE, Test};
use super::scope::{Evaluated, Translated};
use super::text::Str;
use super::value::{BOOL, INT, LIST, MAP, NULL, NUMBER, STRING, Types, Value};

/// To support another function, add an arm. `takes` gives the types that the engine accepts.
pub(super) fn call(name: &str, arguments: &[Value]) -> Translated {
    let takes = |types: &[Types], value: Value| {
        let fits = arguments
            .iter()
            .zip(types)
            .map(|(argument, types)| argument.bind(|it| it.is(*types)));
        Evaluated::from(value).refused_if(!Test::all(fits))
    };
    // A method of the first argument. All arguments must be strings.
    let string_method = |text: &Value, method: &str, result: Types| {
        let rest = Code::join(arguments.iter().skip(1).map(|it| it.code.clone()), ", ");
        let call = code!("{}.{method}({rest})", text.code);
        takes(&[STRING; 3], Value::typed(&call, result))
    };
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
        ("starts_with", [text, _]) => string_method(text, "startsWith", BOOL),
        ("ends_with", [text, _]) => string_method(text, "endsWith", BOOL),
        ("replace_all", [text, old, _]) if is_non_empty(old) => {
            string_method(text, "replace", STRING)
        }
        ("split", [text, separator]) if is_non_empty(separator) => {
            string_method(text, "split", LIST)
        }
        ("to_upper", [text]) => takes(&[STRING], change_case(text, "upperAscii")),
        ("to_lower", [text]) => takes(&[STRING], change_case(text, "lowerAscii")),
        ("regex_match", [regex, text]) if is_non_empty(regex) => {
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
            let mut sorted = list.with_code(list.code.clone());
            sorted.layout.is_unordered = true;
            Evaluated::from(sorted).refused_if(!sorts)
        }
        _ => return Err(format!("it calls `{name}` in a way that CEL cannot follow").into()),
    })
}

fn is_non_empty(text: &Value) -> bool {
    text.known_str().is_some_and(|text| !text.is_empty())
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
fn change_case(text: &Value, method: &str) -> Value {
    text.then(|text| {
        let is_ascii = text.text().matches("^[[:ascii:]]*$");
        let changed =
            code!("dyn({}.{method}())", text.code).unknown_if(text.is(STRING) & !is_ascii);
        Value::new(changed, STRING)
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
            is_small.pick(
                code!("dyn(string({}))", value.code),
                value.code.unknown_if(value.is(NUMBER)),
            ),
            STRING,
        )
    });
    text.text()
}
