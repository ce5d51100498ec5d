//! Draws a scorecard's line charts as SVG.

use std::error::Error;
use std::io;
use std::path::Path;

use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

const COLORS: [(u8, u8, u8); 10] = [
    (31, 119, 180),
    (23, 190, 207),
    (44, 160, 44),
    (188, 160, 20),
    (148, 103, 189),
    (255, 127, 14),
    (214, 39, 40),
    (227, 119, 194),
    (140, 86, 75),
    (90, 90, 90),
];
const FONT: (&str, u32) = ("sans-serif", 15);

pub(super) struct Chart {
    pub(super) title: String,
    pub(super) axes: [&'static str; 2],
    pub(super) series: Vec<Series>,
}

pub(super) struct Series {
    pub(super) name: String,
    /// The engine's number, so that it has one color in every chart.
    pub(super) color: usize,
    pub(super) points: Vec<(f64, f64)>,
}

/// Draws charts side by side, on axes from zero.
pub(super) fn linear(path: &Path, charts: &[Chart]) -> io::Result<()> {
    let (columns, rows) = (charts.len().clamp(1, 2), charts.len().div_ceil(2).max(1));
    page(path, (480 * columns as u32, 340 * rows as u32), |page| {
        if charts.is_empty() {
            page.draw_text("No engine had an error.", &FONT.into_text_style(page), (20, 20))?;
        }
        page.split_evenly((rows, columns)).iter().zip(charts).try_for_each(|(area, chart)| {
            let [(_, x), (_, y)] = chart.extent();
            chart.draw(area, 0.0..x, 0.0..y * 1.5, SeriesLabelPosition::UpperLeft)
        })
    })
}

pub(super) fn logarithmic(path: &Path, chart: &Chart) -> io::Result<()> {
    let [x, y] = chart.extent();
    let (x, y) = ((x.0 / 2.0..x.1 * 2.0).log_scale(), (y.0 / 10.0..y.1 * 2.0).log_scale());
    page(path, (960, 600), |page| chart.draw(page, x, y, SeriesLabelPosition::LowerLeft))
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), Box<dyn Error + Send + Sync>>;

fn page(path: &Path, size: (u32, u32), draw: impl FnOnce(&Area<'_>) -> Drawn) -> io::Result<()> {
    let page = SVGBackend::new(path, size).into_drawing_area();
    page.fill(&WHITE).map_err(io::Error::other)?;
    draw(&page).map_err(io::Error::other)?;
    page.present().map_err(io::Error::other)
}

impl Chart {
    /// Returns the least and the greatest value on each axis.
    fn extent(&self) -> [(f64, f64); 2] {
        let values =
            |axis: usize| self.series.iter().flat_map(|it| &it.points).map(move |&(x, y)| [x, y][axis]);
        [0, 1].map(|axis| {
            (values(axis).reduce(f64::min).unwrap_or(1.0), values(axis).reduce(f64::max).unwrap_or(1.0))
        })
    }

    fn draw<R>(&self, area: &Area<'_>, x: R, y: R, legend: SeriesLabelPosition) -> Drawn
    where
        R: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let mut builder = ChartBuilder::on(area);
        let mut chart = builder
            .caption(&self.title, FONT)
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(60)
            .build_cartesian_2d(x, y)?;
        let (mut mesh, label) = (chart.configure_mesh(), |value: &f64| format!("{}", *value as f32));
        mesh.max_light_lines(0).x_desc(self.axes[0]).y_desc(self.axes[1]).label_style(FONT);
        mesh.x_label_formatter(&label).y_label_formatter(&label).draw()?;
        for Series { name, color, points } in &self.series {
            let (red, green, blue) = COLORS[color % COLORS.len()];
            let style = RGBColor(red, green, blue).filled().stroke_width(2);
            chart
                .draw_series(LineSeries::new(points.iter().copied(), style).point_size(3))?
                .label(name)
                .legend(move |(x, y)| Circle::new((x + 10, y), 4, style));
        }
        Ok(chart.configure_series_labels().position(legend).label_font(FONT).draw()?)
    }
}
