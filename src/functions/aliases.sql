-- Functions that are defined by others. Each line has names, and what they stand for.
-- A name with no arguments is another name for a function. `!` gives the cure for one that is refused,
-- or for arguments that DataFusion's function of that name refuses.
-- A call in capitals is an aggregate, which takes the DISTINCT, ORDER BY, FILTER and OVER of the alias.

-- # Conditions and numbers
if(c, a, b), iff(c, a, b) = CASE WHEN c THEN a ELSE b END
isnull(x) = x IS NULL
isnotnull(x) = x IS NOT NULL
typeof = arrow_typeof
ceiling = ceil
sign = signum
is_nan = isnan
isinf(x), is_inf(x) = abs(x::DOUBLE) = 'inf'::DOUBLE
isfinite(x) = abs(x::DOUBLE) < 'inf'::DOUBLE
mod(a, b) = a % b
pmod(a, b) = (a % b + b) % b
div(a, b) = __named(a, '//') / b
safe_divide(a, b), try_divide(a, b) = a::DOUBLE / nullif(b, 0)
ieee_divide(a, b) = a::DOUBLE / b::DOUBLE
xor(a, b) = __named(a, 'xor') ^ __named(b, 'xor')
shiftleft(a, b) = a << b
shiftright(a, b) = a >> b
width_bucket(x, low, high, n) = CASE WHEN n < 1 OR low = high OR isnan(x::DOUBLE) THEN NULL ELSE floor(least(greatest(n * (x::DOUBLE - low) / (high::DOUBLE - low), -1), n) + 0 * sign(x::DOUBLE + low + high + n))::BIGINT + 1 END
range_bucket(x, bounds) = CASE WHEN x IS NOT NULL THEN array_length(array_filter(bounds, bound -> bound <= x))::BIGINT END
double(x) = x::DOUBLE
float(x) = x::FLOAT
int(x) = x::INT
bigint(x) = x::BIGINT
string(x) = x::TEXT
try ! write TRY_CAST(x AS DOUBLE), or guard the expression with CASE WHEN
trunc ! for a date, write date_trunc('month', d)
hash, xxhash64, farm_fingerprint, conv ! each engine has a hash of its own: write hash_bucket(x, n) for ids, or hash_fraction(x) for splits
randn ! write sqrt(-2 * ln(1 - random())) * cos(2 * pi() * random())
monotonically_increasing_id ! write row_number() OVER ()

-- # Text
size, array_size = len
strlen(s), byte_length(s) = octet_length(s)::BIGINT
lcase = lower
ucase = upper
prefix, startswith = starts_with
suffix, endswith = ends_with
locate(part, s) = strpos(s, part)
editdist3, edit_distance = levenshtein
string_split(s, d), str_split(s, d), split(s, d) = regexp_split_to_array(s, d, literal => true)
string_split_regex, str_split_regex = regexp_split_to_array
regexp_matches, regexp_contains, rlike, regexp = regexp_like
regexp_full_match(s, pattern) = regexp_like(s, '^(?:' || pattern || ')$')
regexp_substr(s, pattern) = CASE WHEN regexp_like(s, pattern) THEN regexp_extract(s, pattern) END
unicode, ord = ascii
sha2(s, bits) = encode(digest(s, 'sha' || bits), 'hex')
parse_url, parse_filename ! take the part with regexp_extract, as in regexp_extract(url, '//([^/]+)', 1)
strip_accents ! write translate(s, 'éü', 'eu')
printf, format, format_string ! join the parts with concat or ||, and shape numbers with round and lpad

-- # JSON
json_extract_path, json_query = json_extract
json_extract_path_text, get_json_object = json_extract_string
json_value, json_extract_scalar = __json_scalar
json_value_array(j, path), json_extract_string_array(j, path) = __json_scalar(j, path || '[*]')
json_exists(j, path) = CASE WHEN j IS NOT NULL THEN json_extract(j, path) IS NOT NULL END
from_json, json_transform, json_tuple ! take each field with ->>, as in (payload ->> 'price')::DOUBLE

-- # Dates and times
year(t) = date_part('year', t)::BIGINT
isoyear(t) = date_part('isoyear', t)::BIGINT
quarter(t) = date_part('quarter', t)::BIGINT
month(t) = date_part('month', t)::BIGINT
week(t), weekofyear(t) = date_part('week', t)::BIGINT
yearweek(t) = isoyear(t) * 100 + week(t)
day(t), dayofmonth(t) = date_part('day', t)::BIGINT
dayofyear(t) = date_part('doy', t)::BIGINT
dayofweek(t), weekday(t) = date_part('dow', t)::BIGINT
isodow(t) = (date_part('dow', t)::BIGINT + 6) % 7 + 1
hour(t) = date_part('hour', t)::BIGINT
minute(t) = date_part('minute', t)::BIGINT
second(t) = date_part('second', t)::BIGINT
dayname(t) = to_char(t, '%A')
monthname(t) = to_char(t, '%B')
epoch(t) = date_part('epoch', t)
unix_timestamp(t), unix_seconds(t) = date_diff('second', TIMESTAMP '1970-01-01', t)
epoch_ms(t), unix_millis(t) = date_diff('millisecond', TIMESTAMP '1970-01-01', t)
epoch_us(t), unix_micros(t) = date_diff('microsecond', TIMESTAMP '1970-01-01', t)
unix_date(t) = date_diff('day', DATE '1970-01-01', t)
timestamp_seconds = to_timestamp_seconds
timestamp_millis = to_timestamp_millis
timestamp_micros = to_timestamp_micros
date(t) = t::DATE
date(y, m, d) = make_date(y, m, d)
make_timestamp(micros) = to_timestamp_micros(micros)
from_utc_timestamp(t, zone) = to_local_time(t::TIMESTAMP AT TIME ZONE 'UTC' AT TIME ZONE zone)
make_timestamp(y, m, d, h, n, s) = make_date(y, m, d)::TIMESTAMP + __interval(h * 3600 + n * 60 + s, 'second')
last_day(t) = (date_trunc('month', t::TIMESTAMP) + INTERVAL '1 month' - INTERVAL '1 day')::DATE
datediff(unit, start, stop) = date_diff(unit, start, stop)
datediff(stop, start), date_diff(stop, start) = date_diff('day', start, stop)
date_sub(unit, start, stop), datesub(unit, start, stop) = date_diff(unit, start, stop, whole => true)
date_add(t, step), timestamp_add(t, step), datetime_add(t, step) = t + __interval(step, 'day')
date_sub(t, step), timestamp_sub(t, step), datetime_sub(t, step) = t - __interval(step, 'day')
add_months(t, n) = t::DATE + __interval(n, 'month')
to_years(n) = __interval(n, 'year')
to_months(n) = __interval(n, 'month')
to_weeks(n) = __interval(n, 'week')
to_days(n) = __interval(n, 'day')
to_hours(n) = __interval(n, 'hour')
to_minutes(n) = __interval(n, 'minute')
to_seconds(n) = __interval(n, 'second')
time_bucket(width, t) = __time_bucket(t, width)
time_bucket(width, t, origin) = date_bin(width, t::TIMESTAMP, origin::TIMESTAMP)
strftime(t, form), format_date(form, t), format_timestamp(form, t) = to_char(t, replace(replace(replace(form, '%f', '%6f'), '%g', '%3f'), '%n', '%9f'))
strptime(s, form), parse_timestamp(form, s) = __parse_time(s, form)
try_strptime(s, form) = __parse_time(s, form, lenient => true)
parse_date(form, s) = __parse_time(s, form)::DATE
timezone ! write from_utc_timestamp(t, 'Europe/Oslo') for the local time of an instant
months_between, age ! write date_sub('month', start, stop) for whole months, or date_diff('day', start, stop)

-- # Lists and structs
list_value, list_pack, array = make_array
struct_extract = get_field
transform, list_apply, array_apply, apply = array_transform
filter = array_filter
forall(xs, test) = array_length(array_filter(xs, test)) = array_length(xs)
explode = unnest
explode_outer(xs) = unnest(CASE WHEN array_length(xs) > 0 THEN xs ELSE array_resize(coalesce(xs, []), 1) END)
generate_subscripts(xs, axis) = unnest(range(1, array_length(xs, axis)::BIGINT + 1))
sequence, generate_array = generate_series
generate_date_array(first, last) = generate_series(first::DATE, last::DATE, INTERVAL '1 day')
generate_date_array(first, last, step) = generate_series(first::DATE, last::DATE, step)
offset(n), safe_offset(n) = CASE WHEN n >= 0 THEN n + 1 END
ordinal(n), safe_ordinal(n) = CASE WHEN n >= 1 THEN n END
list_min = array_min
list_mean = array_avg
list_count(xs) = array_length(array_compact(xs))::BIGINT
list_unique(xs), array_unique(xs) = array_length(array_distinct(array_compact(xs)))::BIGINT
list_last(xs), array_last(xs) = array_element(xs, -1)
list_first(xs), array_first(xs) = array_element(xs, 1)
list_reverse_sort(xs), array_reverse_sort(xs) = array_sort(xs, 'DESC', 'NULLS LAST')
sort_array(xs) = array_sort(xs, 'ASC', 'NULLS FIRST')
sort_array(xs, rises) = CASE WHEN rises THEN array_sort(xs, 'ASC', 'NULLS FIRST') ELSE array_sort(xs, 'DESC', 'NULLS LAST') END
slice(xs, start, n) = array_slice(array_slice(xs, start, -1), 1, n)
list_select(xs, places), array_select(xs, places) = CASE WHEN xs IS NOT NULL THEN array_transform(places, place -> array_element(xs, greatest(place, 0))) END
list_dot_product, list_inner_product, array_dot_product, array_inner_product = inner_product
list_cosine_distance, array_cosine_distance = cosine_distance
list_cosine_similarity(a, b), array_cosine_similarity(a, b) = 1 - cosine_distance(a, b)
list_median(xs) = (SELECT median(__item) FROM unnest(xs) __list(__item))
list_mode(xs) = (SELECT mode(__item) FROM unnest(xs) __list(__item))
list_stddev_samp(xs) = (SELECT stddev_samp(__item) FROM unnest(xs) __list(__item))
list_stddev_pop(xs) = (SELECT stddev_pop(__item) FROM unnest(xs) __list(__item))
map_extract ! for an item of a list, write xs[i]
zip_with ! write [a[i] * b[i] FOR i IN range(1, len(a) + 1)]
inline ! write SELECT item.* FROM t, unnest(items) AS u(item)
list_reduce, array_reduce, reduce, aggregate ! write list_sum or list_product, or aggregate in (SELECT … FROM unnest(xs) t(x))
posexplode ! write it after FROM: FROM t, posexplode(xs) AS p(pos, x)

-- # Aggregates
count() = COUNT(*)
count_if(c), countif(c) = COUNT(CASE WHEN c THEN 1 END)
list = array_agg
collect_list(x) = coalesce(ARRAY_AGG(x) FILTER (WHERE x IS NOT NULL), [])
collect_set(x) = coalesce(ARRAY_AGG(DISTINCT x) FILTER (WHERE x IS NOT NULL), [])
string_agg(x), group_concat(x), listagg(x) = STRING_AGG(x::TEXT, ',')
group_concat, listagg = string_agg
first, arbitrary = first_value
last = last_value
arg_max(x, key) OVER, argmax(x, key) OVER, max_by(x, key) OVER = get_field(MAX(struct(key, x)) FILTER (WHERE x IS NOT NULL AND key IS NOT NULL), 'c1')
arg_min(x, key) OVER, argmin(x, key) OVER, min_by(x, key) OVER = get_field(MIN(struct(key, x)) FILTER (WHERE x IS NOT NULL AND key IS NOT NULL), 'c1')
arg_max(x, key), argmax(x, key), max_by(x, key) = FIRST_VALUE(x ORDER BY key DESC) FILTER (WHERE x IS NOT NULL AND key IS NOT NULL)
arg_min(x, key), argmin(x, key), min_by(x, key) = FIRST_VALUE(x ORDER BY key) FILTER (WHERE x IS NOT NULL AND key IS NOT NULL)
arg_max(x, key, n), max_by(x, key, n) = array_slice(ARRAY_AGG(x ORDER BY key DESC) FILTER (WHERE x IS NOT NULL AND key IS NOT NULL), 1, n)
arg_min(x, key, n), min_by(x, key, n) = array_slice(ARRAY_AGG(x ORDER BY key) FILTER (WHERE x IS NOT NULL AND key IS NOT NULL), 1, n)
max(x, n) = array_slice(ARRAY_AGG(x ORDER BY x DESC) FILTER (WHERE x IS NOT NULL), 1, n)
min(x, n) = array_slice(ARRAY_AGG(x ORDER BY x) FILTER (WHERE x IS NOT NULL), 1, n)
mode(x) OVER = __MODE_OF_ANY(x)
mode(x) = __MODE_OF_SORTED(x ORDER BY x)
every, logical_and = bool_and
logical_or = bool_or
variance = var_samp
std = stddev
percentile = quantile_cont
approx_count_distinct = approx_distinct
approx_quantile, approx_percentile, percentile_approx = approx_percentile_cont
geomean(x), geometric_mean(x) = exp(AVG(ln(x::DOUBLE)))
weighted_avg(x, weight), wavg(x, weight) = SUM(x::DOUBLE * weight) / SUM(weight::DOUBLE) FILTER (WHERE x IS NOT NULL)
quantile(x, q), quantile_disc(x, q) = array_element(array_sort(ARRAY_AGG(x) FILTER (WHERE x IS NOT NULL)), greatest(ceil(q * COUNT(x))::BIGINT, 1))
product(x) = array_product(ARRAY_AGG(x::DOUBLE))
sum ! to count the rows where a condition holds, write count_if(condition)
percentile_cont ! for several, write [quantile_cont(x, 0.25), quantile_cont(x, 0.75)]
percentile_disc ! write quantile_disc(x, 0.5)
histogram, entropy ! count each value with GROUP BY in a subquery, and aggregate those counts
skewness, kurtosis ! in a subquery select (x - avg(x) OVER w) / stddev_pop(x) OVER w AS z, and take avg(z ** 3) or avg(z ** 4)
