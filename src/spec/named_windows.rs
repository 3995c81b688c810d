//! Windows that build on a named one, as in `OVER (w ROWS 3 PRECEDING)`. DataFusion would ignore
//! `w`.

use sqlparser::ast::{
    Expr, Ident, NamedWindowDefinition, NamedWindowExpr, OrderBy, Select, WindowSpec, WindowType,
};

use super::syntax::convert_span;
use super::walk::each_expr;
use crate::error::{Error, Result};
use crate::query::Exclusion;

/// Writes out each window of `select`. Tells whether any built on another.
pub(super) fn expand(select: &mut Select, order: Option<&mut OrderBy>) -> Result<bool> {
    let (mut known, mut extends) = (Vec::<(Ident, WindowSpec)>::new(), false);
    let mut complete = |window: WindowType, known: &[(Ident, WindowSpec)]| {
        let (own, name) = match window {
            WindowType::NamedWindow(name) => (None, name),
            WindowType::WindowSpec(mut own) => match own.window_name.take() {
                Some(name) => (Some(own), name),
                None => return Ok(own),
            },
        };
        let at = convert_span(name.span);
        let Some((_, base)) =
            known.iter().find(|(it, _)| it.value.eq_ignore_ascii_case(&name.value))
        else {
            let names = known.iter().map(|(it, _)| &it.value);
            return Err(Error::spec(format!("unknown window \"{}\"", name.value))
                .suggest(&name.value, names)
                .at(at));
        };
        let Some(mut own) = own else { return Ok(base.clone()) };
        extends = true;
        let exclusion = own.partition_by.pop_if(|key| is_exclusion(key));
        let sets_twice = !own.partition_by.is_empty()
            || !own.order_by.is_empty() && !base.order_by.is_empty()
            || own.window_frame.is_some() && base.window_frame.is_some();
        if sets_twice {
            return Err(Error::spec(format!(
                "a window can only add an order or a frame that \"{}\" lacks",
                name.value
            ))
            .with_help("write the window out in full")
            .at(at));
        }
        let window_frame = own.window_frame.or(base.window_frame.clone());
        Ok(WindowSpec {
            order_by: [&base.order_by[..], &own.order_by].concat(),
            partition_by: exclusion.into_iter().chain(base.partition_by.clone()).collect(),
            window_frame,
            ..base.clone()
        })
    };
    for NamedWindowDefinition(name, window) in &select.named_window {
        let window = match window.clone() {
            NamedWindowExpr::NamedWindow(other) => WindowType::NamedWindow(other),
            NamedWindowExpr::WindowSpec(spec) => WindowType::WindowSpec(spec),
        };
        known.push((name.clone(), complete(window, &known)?));
    }
    let mut write_out = |expr: &mut Expr| {
        if let Expr::Function(call) = expr
            && let Some(window) = call.over.take()
        {
            call.over = Some(WindowType::WindowSpec(complete(window, &known)?));
        }
        Ok(())
    };
    each_expr(&mut select.projection, &mut write_out)?;
    each_expr(&mut select.qualify, &mut write_out)?;
    order.into_iter().try_for_each(|order| each_expr(order, &mut write_out))?;
    Ok(extends)
}

fn is_exclusion(key: &Expr) -> bool {
    Exclusion::of_key(key.to_string().trim_matches(['(', '\'', ')'])).is_some()
}
