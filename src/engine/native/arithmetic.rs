//! The JMESPath functions of numbers, which the engine works out as floats.

use super::code::{Code, code};
use super::logic::{FALSE, TRUE, Test};
use super::scalar::{DECIMAL, NUMERIC};
use super::scope::Evaluated;
use super::value::{DOUBLE, INT, LIST, NULL, NUMBER, STRING, Value};

/// The quantities that a float holds exactly, or to the same rounding as in the engine.
const PLAIN_QUANTITY: &str =
    "^([0-9]{1,15}m?|[0-9]{1,9}([kM]|[KM]i)|[0-9]{1,6}Gi?|[0-9]{1,3}Ti?|[0-9]{1,9}[.][0-9]{1,6})$";
const FACTORS: &str = "{'': 1.0, 'm': 1.0, 'k': 1e3, 'M': 1e6, 'G': 1e9, 'T': 1e12, \
    'Ki': 1024.0, 'Mi': 1048576.0, 'Gi': 1073741824.0, 'Ti': 1099511627776.0}";

/// `None` for another function, or where the result may well be a quantity or a duration. CEL
/// cannot write those as the engine does.
pub(super) fn call(name: &str, arguments: &[Value]) -> Option<Evaluated> {
    let is_plain = |side: &Value| !side.may_be(STRING);
    Some(match (name, arguments) {
        ("to_number", [value]) => value.then(to_number).into(),
        ("abs", [value]) => {
            let size = |it: &Value| number(&code!("[{0}, -{0}].max()", float(it)), false);
            Evaluated::from(value.then(size)).refused_if(!value.is(NUMBER))
        }
        ("add", [left, right]) if is_plain(left) || is_plain(right) => binary(left, "+", right),
        ("subtract", [left, right]) if is_plain(left) || is_plain(right) => {
            binary(left, "-", right)
        }
        ("multiply", [left, right]) if is_plain(left) && is_plain(right) => {
            binary(left, "*", right)
        }
        ("divide", [left, right]) if is_plain(left) || right.may_be(STRING) => divide(left, right),
        ("modulo", [left, right]) if is_plain(left) || is_plain(right) => modulo(left, right),
        ("max" | "min", [list]) if list.layout.depth == 0 => extreme(list, name),
        _ => return None,
    })
}

/// The server refuses a conversion that it can see will fail.
fn float(number: &Value) -> Code {
    match number.may_be(NUMBER) {
        true => code!("double({})", number.code),
        false => code!("0.0"),
    }
}

/// A float that is whole is an integer. Unless it `is_bounded`, it may have overflowed or lost digits.
fn number(float: &Code, is_bounded: bool) -> Value {
    Value::typed(float, DOUBLE).then(|float| {
        let float = &float.code;
        let is_small = float.is("<", "9e15") & float.is(">", "-9e15");
        let is_whole = is_small.clone() & float.is("==", code!("double(int({float}))"));
        let number = is_whole.pick(code!("dyn(int({float}))"), float.clone());
        Value::new(
            number.unknown_if(Test::from(!is_bounded) & !is_small),
            NUMBER,
        )
    })
}

/// `make` of them, which the function refuses unless `test` holds.
fn of_both(
    [left, right]: [&Value; 2],
    test: impl Fn(&Value, &Value) -> Test,
    make: impl Fn(&Value, &Value) -> Value,
) -> Evaluated {
    let value = left.then(|left| right.then(|right| make(left, right)));
    let is_refused = !left.bind(|left| right.bind(|right| test(left, right)));
    Evaluated::from(value).refused_if(is_refused)
}

fn binary(left: &Value, operator: &str, right: &Value) -> Evaluated {
    of_both(
        [left, right],
        |left, right| left.is(NUMBER) & right.is(NUMBER),
        |left, right| number(&code!("{} {operator} {}", float(left), float(right)), false),
    )
}

fn modulo(left: &Value, right: &Value) -> Evaluated {
    let is_whole = |side: &Value| {
        side.is(NUMBER)
            & TRUE.unknown_if(side.is(DOUBLE) | float(side).is(">", "9e15"))
            & TRUE.unknown_if(float(side).is("<", "-9e15"))
    };
    of_both(
        [left, right],
        |left, right| is_whole(left) & is_whole(right) & right.code.is("!=", 0),
        |left, right| Value::typed(&code!("int({}) % int({})", float(left), float(right)), INT),
    )
}

fn divide(left: &Value, right: &Value) -> Evaluated {
    let amount = |side: &Value| {
        let text = &side.code;
        let (digits, unit) = (
            code!("{text}.find('^[0-9.]*')"),
            code!("{text}.find('[a-zA-Z]*$')"),
        );
        let divisor = code!("({text}.endsWith('m') ? 1e3 : 1.0)");
        let quantity = code!("(double({digits}) * {FACTORS}[{unit}] / {divisor})");
        side.is(STRING).pick(quantity, float(side))
    };
    let is_defined = |left: &Value, right: &Value| {
        let is_quantity = |side: &Value| match side.is(STRING) {
            FALSE => FALSE,
            is_text => is_text & side.text().matches(PLAIN_QUANTITY),
        };
        let is_zero = right.code.is("==", 0);
        let of_texts = (is_quantity(left) & is_quantity(right))
            .choose(right.text().matches("[1-9]"), Test::unknown());
        left.is(NUMBER) & right.is(NUMBER) & !is_zero
            | left.is(STRING) & right.is(STRING | NUMBER) & of_texts
    };
    of_both([left, right], is_defined, |left, right| {
        let quotient = code!("{} / {}", amount(left), amount(right));
        number(&quotient, !left.may_be(NUMBER))
    })
}

fn to_number(value: &Value) -> Value {
    let mut kept = value.with_code(value.code.clone());
    (kept.types, kept.layout) = (NUMBER, Default::default());
    let kept = kept.or_null_unless(&value.is(NUMBER));
    if !value.may_be(STRING) {
        return kept;
    }
    let text = value.text();
    let other = Value::new(code!("dyn(null)").unknown_if(text.matches(NUMERIC)), NULL);
    let parsed = Value::choose(
        &text.matches(DECIMAL),
        &number(&code!("double({})", value.code), true),
        &other,
    );
    Value::choose(&value.is(STRING), &parsed, &kept)
}

fn extreme(list: &Value, method: &str) -> Evaluated {
    let is_all = |list: &Value, types| list.is(LIST) & list.all(|element| element.is(types));
    let value = list.then(|list| {
        let (all, each) = (&list.code, Code::fresh());
        let of = |kind| code!("{all}.map({each}, {kind}({each})).{method}()");
        let text = Value::typed(&of("string"), STRING).or_null_unless(&is_all(list, STRING));
        Value::choose(&is_all(list, NUMBER), &number(&of("double"), false), &text)
            .or_null_unless(&(list.is(LIST) & list.any(|_| TRUE)))
    });
    Evaluated::from(value).refused_if(!list.bind(|it| is_all(it, NUMBER) | is_all(it, STRING)))
}
