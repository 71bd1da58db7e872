//! Latency and bandwidth against message size, beside the peers.

use std::path::Path;

use anyhow::Result;
use anyverbs_rig::{Hosts, Link};
use plotters::coord::Shift;
use plotters::prelude::*;
use serde_json::{Value, json};

use super::comparison::{sized_job, two_cores, use_tcp_cubic};
use super::report::median;
use super::tools::{Quantity, Tool};

/// The chart's name among the rows of `cargo xtask bench`.
pub const NAME: &str = "chart";

const NAMES: [&str; 3] = ["anyverbs", "UCX, shared memory", "TCP, loopback"];
const COLOURS: [RGBColor; 3] = [RGBColor(213, 94, 0), RGBColor(0, 114, 178), RGBColor(90, 90, 90)];
const MAX_ROUNDS: u32 = 3;

struct Panel {
    title: &'static str,
    quantity: Quantity,
    /// In the order of [`NAMES`].
    tools: [Tool; 3],
    /// Message sizes, as powers of two.
    powers: &'static [u32],
}

const PANELS: [Panel; 2] = [
    Panel {
        title: "Latency in µs (ib_send_lat)",
        quantity: Quantity::Latency,
        tools: [Tool::Perftest("ib_send_lat"), Tool::UcxShm("tag_lat"), Tool::Sockperf],
        powers: &[3, 6, 9, 12, 15],
    },
    Panel {
        title: "Bandwidth in GB/s (ib_write_bw)",
        quantity: Quantity::Bandwidth,
        tools: [Tool::Perftest("ib_write_bw"), Tool::UcxShm("tag_bw"), Tool::Iperf3],
        powers: &[8, 11, 14, 17, 20],
    },
];

impl Panel {
    /// For each size, each tool's median, in the unit that is shown.
    fn measure(&self, hosts: &Hosts, rounds: u32) -> Result<Vec<[f64; 3]>> {
        let point = |&power: &u32| {
            let job = |tool| sized_job(tool, hosts, two_cores()?, self.quantity, 1 << power);
            let jobs = self.tools.map(job).into_iter().collect::<Result<Vec<_>>>()?;
            let mut samples = [const { Vec::new() }; 3];
            for _ in 0..rounds {
                for ((tool, job), samples) in self.tools.iter().zip(&jobs).zip(&mut samples) {
                    samples.push(tool.measure(job)?);
                }
            }
            Ok(samples.map(|samples| self.quantity.unit().scale(median(samples))))
        };
        self.powers.iter().map(point).collect()
    }

    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>, points: &[[f64; 3]]) -> Result<()> {
        let highest = points.iter().flatten().copied().fold(0.0, f64::max);
        let (first, last) = (self.powers[0], self.powers[self.powers.len() - 1]);
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, ("sans-serif", 20))
            .margin(20)
            .x_label_area_size(40)
            .y_label_area_size(35)
            .build_cartesian_2d(
                (first..last).with_key_points(self.powers.into()),
                0.0..highest * 1.1,
            )?;
        let size = |&power: &u32| {
            format!("{} {}", 1 << (power % 10), ["B", "KiB", "MiB"][power as usize / 10])
        };
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).x_desc("Message size").x_label_formatter(&size);
        mesh.label_style(("sans-serif", 15)).draw()?;
        for (index, (name, colour)) in NAMES.into_iter().zip(COLOURS).enumerate() {
            let (line, style) = (points.iter().map(|it| it[index]), colour.stroke_width(2));
            chart
                .draw_series(
                    LineSeries::new(self.powers.iter().copied().zip(line), style).point_size(3),
                )?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft);
        Ok(legend.label_font(("sans-serif", 15)).draw()?)
    }
}

/// Measures on one host, draws into `file`, and returns the points.
pub fn run(anyverbs: &Path, rounds: u32, file: &Path) -> Result<Value> {
    let hosts = Hosts::new(anyverbs, Link::SharedMemory)?;
    use_tcp_cubic(&hosts)?;
    let picture = SVGBackend::new(file, (900, 360)).into_drawing_area();
    picture.fill(&WHITE)?;
    let mut panels = Vec::new();
    for (panel, area) in PANELS.iter().zip(picture.split_evenly((1, 2))) {
        let points = panel.measure(&hosts, rounds.min(MAX_ROUNDS))?;
        panel.draw(&area, &points)?;
        let sizes: Vec<_> = panel.powers.iter().map(|power| 1 << power).collect();
        panels.push(
            json!({ "title": panel.title, "lines": NAMES, "sizes": sizes, "points": points }),
        );
    }
    picture.present()?;
    Ok(panels.into())
}
