//! Functions of times, which are RFC 3339 strings unless a layout is given.

use super::{Arguments, CallResult, Function, refusal};
use crate::expr::EvalError;
use crate::expr::time::{RFC_3339, Time, cron};
use crate::k8s::duration;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new("time_add", 2, |call| {
        write(time(call, 0)?.checked_add(length(call, 1)?))
    }),
    Function::new(
        "time_after",
        2,
        |call| Ok((elapsed(call, 1, 0)? > 0).into()),
    ),
    Function::new("time_before", 2, |call| {
        Ok((elapsed(call, 0, 1)? > 0).into())
    }),
    Function::new("time_between", 3, |call| {
        Ok((elapsed(call, 1, 0)?.min(elapsed(call, 0, 2)?) > 0).into())
    }),
    Function::new("time_diff", 2, |call| {
        call.output(duration::format(elapsed(call, 0, 1)?))
    }),
    Function::new("time_now", 0, |_| write(Some(Time::now()))),
    Function::new("time_now_utc", 0, |_| write(Time::now().utc())),
    Function::new("time_parse", 2, parse),
    Function::new("time_since", 3, since),
    Function::new("time_to_cron", 1, |call| {
        call.output(cron(time(call, 0)?.clock()))
    }),
    Function::new("time_truncate", 2, |call| {
        write(time(call, 0)?.truncate(length(call, 1)?))
    }),
    Function::new("time_utc", 1, |call| write(time(call, 0)?.utc())),
];

fn read(call: &Arguments<'_, '_>, index: usize, layout: &str) -> Result<Time, EvalError> {
    call.budget.spend_items(layout.len())?;
    Time::parse(layout, call.string(index)?).ok_or_else(|| {
        let form = if layout == RFC_3339 {
            "RFC 3339 form"
        } else {
            "the given layout"
        };
        refusal(format!("argument {} is not a time in {form}", index + 1))
    })
}

fn time(call: &Arguments<'_, '_>, index: usize) -> Result<Time, EvalError> {
    read(call, index, RFC_3339)
}

fn length(call: &Arguments<'_, '_>, index: usize) -> Result<i64, EvalError> {
    duration::parse(call.string(index)?)
        .ok_or_else(|| call.mismatch(index, "a duration such as 1h30m"))
}

fn elapsed(call: &Arguments<'_, '_>, from: usize, to: usize) -> Result<i64, EvalError> {
    Ok(time(call, to)?.since(time(call, from)?))
}

fn write(time: Option<Time>) -> CallResult<'static> {
    Ok(time
        .ok_or_else(|| refusal("the time is out of range"))?
        .to_string()
        .into())
}

/// A layout that is an integer means seconds since 1970.
fn parse<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let layout = call.string(0)?;
    if layout.parse::<i64>().is_err() {
        return write(Some(read(call, 1, layout)?));
    }
    let seconds = call
        .string(1)?
        .parse()
        .map_err(|_| refusal("argument 2 is not a whole number of seconds"))?;
    write(Time::from_epoch(seconds))
}

fn since<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let layout = Some(call.string(0)?)
        .filter(|layout| !layout.is_empty())
        .unwrap_or(RFC_3339);
    let end = if call.string(2)?.is_empty() {
        Time::now()
    } else {
        read(call, 2, layout)?
    };
    call.output(duration::format(end.since(read(call, 1, layout)?)))
}
