//! What a saved state must have come from.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;

use super::Plan;
use super::key::Fingerprint;
use crate::epoch::{Origin, SourceStamp};
use crate::error::Result;
use crate::query::{Input, InputKind};
use crate::source::{Inode, KeptFiles, RowFilter, Table};
use crate::value::Value;

impl Plan {
    /// For each file of `table`, whether any scan of `input` has to open it.
    fn files_read(&self, input: &Input, table: &dyn Table) -> Result<Vec<bool>> {
        let mut read = vec![false; table.files().len()];
        let (mut waiting, mut seen): (Vec<_>, _) = (self.queries().cloned().collect(), Vec::new());
        while let Some(plan) = waiting.pop() {
            plan.apply_with_subqueries(|step| {
                let LogicalPlan::TableScan(scan) = step else {
                    return Ok(TreeNodeRecursion::Continue);
                };
                match Input::of(&scan.source) {
                    Some(own) if std::ptr::eq(own, input) => {
                        let passing = table.files_passing(RowFilter {
                            conditions: &scan.filters,
                            props: &self.compiler.props,
                        })?;
                        read.iter_mut().zip(passing).for_each(|(read, passes)| *read |= passes);
                    }
                    Some(Input { label, kind: InputKind::Computed { optimized, .. }, .. })
                        if !seen.contains(label) =>
                    {
                        seen.push(label.clone());
                        waiting.push(optimized.clone());
                    }
                    _ => {}
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        Ok(read)
    }

    /// A hash of the names and sizes of the files that it reads, if it reads any.
    pub fn files_digest(&self) -> Result<Option<u64>> {
        let mut digest = None;
        for input in &self.inputs {
            let InputKind::Table(table) = &input.kind else { continue };
            for (file, is_read) in table.files().iter().zip(self.files_read(input, &**table)?) {
                let digest = digest.get_or_insert_with(Fingerprint::default);
                is_read.then(|| digest.add(&file.name).add(file.bytes));
            }
            table.pinned_version().zip(digest.as_mut()).map(|(version, it)| it.add(version));
        }
        Ok(digest.map(|digest| digest.number() as u64))
    }

    /// As hashes, so that it holds no secret.
    pub fn origin(&self) -> Result<Origin> {
        let mut sources = Vec::new();
        for input in &self.inputs {
            let InputKind::Table(table) = &input.kind else { continue };
            let (files, version) = (table.files(), table.version()?);
            if files.is_empty() && version.is_none() {
                continue;
            }
            let [mut listing, mut versions, mut read] = [(); 3].map(|()| Fingerprint::default());
            for (file, is_read) in files.iter().zip(self.files_read(input, &**table)?) {
                listing.add(&file.name).add(file.bytes);
                versions.add(&file.version);
                if is_read {
                    read.add(&file.name).add(file.bytes).add(&file.version);
                }
            }
            // That of files says that bad rows are left out. A run that failed on one can go on.
            version.filter(|_| files.is_empty()).inspect(|version| _ = versions.add(version));
            if let Some(version) = table.pinned_version() {
                listing.add(version);
                read.add(version);
            }
            sources.push(SourceStamp {
                name: input.label.clone(),
                files: files.len(),
                bytes: files.iter().map(|file| file.bytes).sum(),
                listing: listing.hex(),
                versions: versions.hex(),
                read: (!files.is_empty()).then(|| read.hex()),
                inodes: files
                    .iter()
                    .try_fold(Inode::default(), |all, it| Some(all.and(it.inode?)))
                    .filter(|_| !files.is_empty()),
                kept: (!files.is_empty()).then(|| match table.pinned_version() {
                    Some(version) => KeptFiles::Version(version),
                    None => KeptFiles::of(files.iter().map(|it| (&*it.name, it.modified))),
                }),
            });
        }
        // The program passes every parameter as text, so 5 and '5' are one value.
        let digest = |value: &Value| {
            Fingerprint::default()
                .add(value.as_text().map_or_else(|| value.to_string(), Into::into))
                .hex()
        };
        let params =
            self.params.iter().map(|(name, value)| (name.clone(), digest(value))).collect();
        Ok(Origin { spec: format!("{:016x}", self.spec_digest), params, sources })
    }
}
