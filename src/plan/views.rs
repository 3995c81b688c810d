//! The views of an interleave, each of which has a snapshot of its own.

use datafusion::logical_expr::LogicalPlan;

use super::catalog::Catalog;
use super::key::{Fingerprint, plan_key};
use super::{interleave, widths};
use crate::error::Result;
use crate::spec::InterleaveCall;

pub(crate) struct View {
    pub name: String,
    /// The once-only half of the query, over this view alone.
    pub(super) once: LogicalPlan,
    /// The same for all views, so that their rows can be decoded together.
    pub(super) widths: Vec<u8>,
    /// No share is in it.
    pub key: u128,
}

impl View {
    /// `once` is not yet optimized, and `how` is all else that its rows follow from.
    pub(super) fn all_of(
        once: &LogicalPlan,
        call: &InterleaveCall,
        how: &str,
        catalog: &Catalog,
    ) -> Result<Vec<Self>> {
        let view = |(plan, (name, _)): (LogicalPlan, &(String, f64))| {
            let (key, once) = (plan_key(&plan, how)?, catalog.optimize(plan)?);
            Ok(Self { name: name.clone(), widths: widths::widths(&once, false), once, key })
        };
        let views = interleave::split(once, call)?.into_iter().zip(&call.views).map(view);
        let mut views = views.collect::<Result<Vec<_>>>()?;
        let widest = |column: usize| {
            let mut own = views.iter().map(|view| view.widths[column]);
            own.try_fold(0, |most, own| (own > 0).then(|| own.max(most))).unwrap_or(0)
        };
        let widths: Vec<_> = (0..once.schema().fields().len()).map(widest).collect();
        for view in &mut views {
            view.key =
                Fingerprint::default().add(format_args!("{:?}", (view.key, &widths))).number();
            view.widths.clone_from(&widths);
        }
        Ok(views)
    }
}
