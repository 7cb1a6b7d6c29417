//! Functions of numbers, and arithmetic on quantities and durations.

use super::{Arguments, CallResult, Function, number, refusal};
use crate::expr::EvalError;
use crate::expr::jmespath::Data;
use crate::k8s::duration;
use crate::k8s::number::as_integer;
use crate::k8s::quantity::Quantity;

use Operand::{Amount, Duration, Number};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new("abs", 1, |call| number(call.number(0)?.abs())),
    Function::new("add", 2, |call| binary(call, add)),
    Function::new("avg", 1, average),
    Function::new("ceil", 1, |call| number(call.number(0)?.ceil())),
    Function::new("divide", 2, |call| binary(call, divide)),
    Function::new("floor", 1, |call| number(call.number(0)?.floor())),
    Function::new("modulo", 2, |call| binary(call, modulo)),
    Function::new("multiply", 2, |call| binary(call, multiply)),
    Function::new("round", 2, round),
    Function::new("subtract", 2, |call| binary(call, subtract)),
    Function::new("sum", 1, sum),
    Function::new("to_number", 1, to_number),
];

#[derive(Clone, Copy)]
enum Operand {
    Number(f64),
    Amount(Quantity),
    Duration(i64),
}

type Calculated = Result<Operand, EvalError>;

impl Operand {
    /// A string is a quantity if it can be, so `5m` is five thousandths.
    fn read(data: &Data<'_>, call: &Arguments<'_, '_>) -> Calculated {
        let text = data.as_str().unwrap_or_default();
        call.budget.spend_bytes(text.len())?;
        (data.as_f64().map(Number))
            .or_else(|| Quantity::parse(text).map(Amount))
            .or_else(|| duration::parse(text).map(Duration))
            .ok_or_else(|| {
                refusal(format!(
                    "operands must be numbers, quantities or durations (found {})",
                    data.type_name()
                ))
            })
    }

    fn write(self) -> CallResult<'static> {
        match self {
            Number(value) => number(value),
            Amount(quantity) => Ok(quantity.to_string().into()),
            Duration(length) => Ok(duration::format(length).into()),
        }
    }

    fn as_divisor(self) -> Calculated {
        match self {
            Number(0.0) | Duration(0) => Err(refusal("the divisor is zero")),
            Amount(quantity) if quantity.is_zero() => Err(refusal("the divisor is zero")),
            _ => Ok(self),
        }
    }

    fn kind(self) -> &'static str {
        match self {
            Number(_) => "a number",
            Amount(_) => "a quantity",
            Duration(_) => "a duration",
        }
    }
}

fn binary<'a>(
    call: &Arguments<'_, 'a>,
    operation: fn(Operand, Operand) -> Calculated,
) -> CallResult<'a> {
    operation(
        Operand::read(call.any(0), call)?,
        Operand::read(call.any(1), call)?,
    )?
    .write()
}

fn mixed(left: Operand, right: Operand) -> Calculated {
    Err(refusal(format!(
        "it cannot combine {} with {}",
        left.kind(),
        right.kind()
    )))
}

fn in_range(result: Option<Operand>) -> Calculated {
    result.ok_or_else(|| refusal("the result is out of range"))
}

fn nanoseconds(length: f64) -> Option<Operand> {
    as_integer(length.trunc()).map(Duration)
}

fn add(left: Operand, right: Operand) -> Calculated {
    in_range(match (left, right) {
        (Number(left), Number(right)) => Some(Number(left + right)),
        (Amount(left), Amount(right)) => left.checked_add(right).map(Amount),
        (Duration(left), Duration(right)) => left.checked_add(right).map(Duration),
        _ => return mixed(left, right),
    })
}

fn subtract(left: Operand, right: Operand) -> Calculated {
    in_range(match (left, right) {
        (Number(left), Number(right)) => Some(Number(left - right)),
        (Amount(left), Amount(right)) => left.checked_sub(right).map(Amount),
        (Duration(left), Duration(right)) => left.checked_sub(right).map(Duration),
        _ => return mixed(left, right),
    })
}

fn multiply(left: Operand, right: Operand) -> Calculated {
    in_range(match (left, right) {
        (Number(left), Number(right)) => Some(Number(left * right)),
        (Amount(amount), Number(factor)) | (Number(factor), Amount(amount)) => {
            Quantity::from_f64(factor)
                .and_then(|factor| amount.checked_mul(factor))
                .map(Amount)
        }
        (Duration(length), Number(factor)) | (Number(factor), Duration(length)) => {
            nanoseconds(length as f64 * factor)
        }
        _ => return mixed(left, right),
    })
}

fn divide(left: Operand, right: Operand) -> Calculated {
    in_range(match (left, right.as_divisor()?) {
        (Number(left), Number(right)) => Some(Number(left / right)),
        (Amount(left), Amount(right)) => Some(Number(left.as_f64() / right.as_f64())),
        (Duration(left), Duration(right)) => Some(Number(left as f64 / right as f64)),
        (Amount(amount), Number(divisor)) => Quantity::from_f64(divisor)
            .and_then(|divisor| amount.checked_div(divisor))
            .map(Amount),
        (Duration(length), Number(divisor)) => nanoseconds(length as f64 / divisor),
        _ => return mixed(left, right),
    })
}

fn modulo(left: Operand, right: Operand) -> Calculated {
    let remainder = match (left, right.as_divisor()?) {
        (Number(left), Number(right)) => as_integer(left)
            .and(as_integer(right))
            .map(|_| Number(left % right)),
        (Amount(left), Amount(right)) => left.checked_rem(right).map(Amount),
        (Duration(left), Duration(right)) => left.checked_rem(right).map(Duration),
        _ => return mixed(left, right),
    };
    remainder.ok_or_else(|| refusal("the operands must be whole"))
}

fn sum<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let mut operands = call.list(0)?.iter().map(|item| Operand::read(&item, call));
    let first = operands
        .next()
        .ok_or_else(|| refusal("the array is empty"))??;
    operands
        .try_fold(first, |total, next| add(total, next?))?
        .write()
}

fn average<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let list = call.list(0)?;
    match list.iter().map(|item| item.as_f64()).sum::<Option<f64>>() {
        None => Err(refusal("it averages only numbers")),
        Some(_) if list.len() == 0 => Ok(Data::NULL),
        Some(total) => number(total / list.len() as f64),
    }
}

fn round<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let places =
        u8::try_from(call.integer(1)?).map_err(|_| refusal("the places must be from 0 to 255"))?;
    let shift = 10_f64.powi(places.into());
    number((call.number(0)? * shift).round() / shift)
}

fn to_number<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    Ok(match call.any(0) {
        data if data.as_f64().is_some() => data.clone(),
        data if data.as_str().is_some() => {
            let parsed = call.string(0)?.parse().ok();
            parsed
                .and_then(|value| number(value).ok())
                .unwrap_or(Data::NULL)
        }
        _ => Data::NULL,
    })
}
