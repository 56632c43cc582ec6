"""DuckDB's exact, deterministic functions. Made by scripts/make_catalogue.py.

A signature is a letter for each argument, `+` and one for any more, `>` and the result.
"""

LETTERS = {
    "b": "boolean",
    "i": "integer",
    "d": "double",
    "s": "text",
    "t": "time",
    "D": "date",
    "v": "interval",
    "l": "list",
    "j": "json",
    "a": "any",
}
SCALARS = """
abs d>d i>i
acos d>d
acosh d>d
add +l>l Di>D Dv>t d>d dd>d i>i iD>D ii>i tv>t vD>t vt>t vv>v
array_append aa>a
array_cat +l>l
array_concat +l>l
array_contains la>b
array_cosine_distance ll>d
array_cosine_similarity ll>d
array_cross_product ll>l
array_distance ll>d
array_distinct l>l
array_dot_product ll>d
array_extract li>a si>s
array_grade_up l>l ls>l lss>l
array_has la>b
array_has_all ll>b
array_has_any ll>b
array_indexof la>i
array_inner_product ll>d
array_intersect ll>l
array_length l>i li>i
array_negative_dot_product ll>d
array_negative_inner_product ll>d
array_pop_back a>a
array_pop_front a>a
array_position la>i
array_prepend aa>a
array_push_back aa>a
array_push_front aa>a
array_resize la>l laa>l
array_reverse a>a
array_reverse_sort l>l ls>l
array_select ll>l
array_slice aaa>a aaai>a
array_sort l>l ls>l lss>l
array_to_json +a>j
array_to_string aa>a
array_to_string_comma_default aa>a
array_unique l>i
array_value +a>l
array_where ll>l
array_zip +a>l
ascii s>i
asin d>d
asinh d>d
assert_true a>a aa>a
atan d>d
atan2 dd>d
atanh d>d
bar ddd>s dddd>s
base64 a>s
bin i>s s>s
binom ii>i
bit_count i>i
bit_length s>i
bit_position aa>i
bitstring si>a
bitstring_byte_comparable a>a
can_cast_implicitly aa>b
cardinality a+a>i
cast_to_type aa>a
cbrt d>d
ceil d>d
ceiling d>d
century D>i t>i v>i
char_length l>i s>i
character_length l>i s>i
chr i>s
coalesce a+a>a
concat a+a>a
concat_ws sa+a>s
contains la>b ss>b
cos d>d
cosh d>d
cot d>d
damerau_levenshtein ss>i
date_add aa>a
date_diff sDD>i stt>i
date_part lD>a lt>a lv>a sD>d st>d sv>d
date_sub sDD>i stt>i
date_trunc sD>t st>t sv>v
datediff sDD>i stt>i
datepart lD>a lt>a lv>a sD>d st>d sv>d
datesub sDD>i stt>i
datetrunc sD>t st>t sv>v
day D>i t>i v>i
dayname D>s t>s
dayofmonth D>i t>i v>i
dayofweek D>i t>i v>i
dayofyear D>i t>i v>i
days_in_month a>a
decade D>i t>i v>i
decimal_division dd>d ddi>d
decode a>s as>s
degrees d>d
divide dd>d ii>i
editdist3 ss>i
element_at aa>l
encode s>a
ends_with ss>b
epoch D>d t>d v>d
epoch_ms D>i i>t t>i v>i
epoch_ns D>i t>i v>i
epoch_us D>i t>i v>i
equi_width_bins aaib>l ddib>l iiib>l ttib>l
era D>i t>i v>i
even d>d
exp d>d
factorial i>i
fdiv aa>a
flatten l>l
floor d>d
fmod dd>d
format s+a>s
formatReadableDecimalSize i>s
formatReadableSize i>s
format_bytes i>s
from_base64 s>a
from_binary s>a
from_hex s>a
from_json js>a ss>a
from_json_strict js>a ss>a
gamma d>d
gcd ii>i
generate_series i>l ii>l iii>l ttv>l
get_bit ai>i
grade_up l>l ls>l lss>l
greatest a+a>a
greatest_common_divisor ii>i
hamming ss>i
hash a+a>i
hex i>s s>s
hive_partition_component sa>s
hour D>i t>i v>i
if baa>a
ifnull aa>a
ilike_escape sss>b
instr ss>i
is_histogram_other_bin a>b
isfinite D>b d>b t>b
isinf D>b d>b t>b
isnan d>b
isodow D>i t>i v>i
isoyear D>i t>i v>i
jaccard ss>d
jaro_similarity ss>d ssd>d
jaro_winkler_similarity ss>d ssd>d
json a>a
json_array +a>j
json_array_length j>i jl>l js>i s>i sl>l ss>i
json_contains jj>b js>b sj>b ss>b
json_copy_strftime_if_date Da>a aa>a
json_copy_strftime_if_timestamp aa>a ta>a
json_deep_merge jj+j>j
json_exists jl>l js>b sl>l ss>b
json_extract ji>j jl>l js>j si>j sl>l ss>j
json_extract_path ji>j jl>l js>j si>j sl>l ss>j
json_extract_path_text ji>s jl>l js>s si>s sl>l ss>s
json_extract_string ji>s jl>l js>s si>s sl>l ss>s
json_insert jsj>j
json_keys j>l jl>l js>l s>l sl>l ss>l
json_merge_patch jj+j>j
json_merge_patch_diff jj>j
json_normalize j>s
json_object +a>j
json_pretty j>s
json_quote +a>j
json_remove js>j
json_replace jsj>j
json_set jsj>j
json_strip_nulls j>j
json_structure j>j s>j
json_transform js>a ss>a
json_transform_strict js>a ss>a
json_type j>s jl>l js>s s>s sl>l ss>s
json_valid j>b s>b
json_value ji>s jl>l js>s si>s sl>l ss>s
julian D>d t>d
last_day D>D t>D
lcase s>s
lcm ii>i
least a+a>a
least_common_multiple ii>i
left si>s
left_grapheme si>s
len l>i s>i
length l>i s>i
length_grapheme s>i
levenshtein ss>i
lgamma d>d
like_escape sss>b
list_any_value a>a
list_append aa>a
list_avg a>a
list_bit_and a>a
list_bit_or a>a
list_bit_xor a>a
list_bool_and a>a
list_bool_or a>a
list_cat +l>l
list_concat +l>l
list_contains la>b
list_cosine_distance ll>d
list_cosine_similarity ll>d
list_count a>a
list_distance ll>d
list_distinct l>l
list_dot_product ll>d
list_element li>a si>s
list_entropy a>a
list_extract li>a si>s
list_first a>a
list_grade_up l>l ls>l lss>l
list_has la>b
list_has_all ll>b
list_has_any ll>b
list_histogram a>a
list_indexof la>i
list_inner_product ll>d
list_intersect ll>l
list_kurtosis a>a
list_kurtosis_pop a>a
list_last a>a
list_mad a>a
list_max a>a
list_median a>a
list_min a>a
list_mode a>a
list_negative_dot_product ll>d
list_negative_inner_product ll>d
list_pack >l a+a>l
list_position la>i
list_prepend aa>a
list_product a>a
list_resize la>l laa>l
list_reverse a>a
list_reverse_sort l>l ls>l
list_select ll>l
list_sem a>a
list_skewness a>a
list_slice aaa>a aaai>a
list_sort l>l ls>l lss>l
list_stddev_pop a>a
list_stddev_samp a>a
list_string_agg a>a
list_sum a>a
list_unique l>i
list_value >l a+a>l
list_var_pop a>a
list_var_samp a>a
list_where ll>l
list_zip +a>l
ln d>d
log d>d dd>d
log10 d>d
log2 d>d
lower s>s
lpad sis>s
ltrim s>s ss>s
make_date i>D iii>D
make_time iid>a
make_timestamp i>t iiiiid>t
make_timestamp_ms i>t
make_timestamp_ns i>t
make_timestamptz i>t iiiiid>t iiiiids>t
make_type s+a>a
map >a ll>a
map_concat +a>l
map_contains aa>b
map_contains_entry aaa>a
map_contains_value aa>a
map_entries a>l
map_extract aa>l
map_extract_value aa>a
map_from_entries l>a
map_keys a>l
map_to_pg_oid a>a
map_type_id_to_pg_oid a>a
map_values a>l
md5 s>s
md5_number s>i
md5_number_lower a>a
md5_number_upper a>a
microsecond D>i t>i v>i
millennium D>i t>i v>i
millisecond D>i t>i v>i
minute D>i t>i v>i
mismatches ss>i
mod dd>d ii>i
month D>i t>i v>i
monthname D>s t>s
multiply dd>d dv>v ii>i iv>v vd>v vi>v
nanosecond D>i t>i v>i
nextafter dd>d
nfc_normalize s>s
normalized_interval v>v
not_ilike_escape sss>b
not_like_escape sss>b
nullif aa>a
octet_length a>i
ord s>i
overlay ssi>s ssii>s
parse_dirname s>s ss>s
parse_dirpath s>s ss>s
parse_filename s>s sb>s sbs>s ss>s
parse_formatted_bytes s>i
parse_path s>l ss>l
path_join s+s>s
pi >d
position ss>i
pow dd>d
power dd>d
prefix ss>b
printf s+a>s
quarter D>i t>i v>i
radians d>d
range i>l ii>l iii>l ttv>l
regexp_escape s>s
regexp_extract ss>s ssi>s ssis>s ssl>s ssls>s sss>s
regexp_extract_all ss>l ssi>l ssis>l ssl>l ssls>l
regexp_full_match ss>b sss>b
regexp_matches ss>b sss>b
regexp_replace sss>s ssss>s
regexp_split_to_array ss>l sss>l
remap_struct aaaa>a
repeat li>l si>s
replace sss>s
replace_type aaa>a
reverse s>s
right si>s
right_grapheme si>s
round d>d di>d i>i ii>i
round_even di>d ii>i
roundbankers di>d ii>i
row +a>a
row_to_json +a>j
rpad sis>s
rtrim s>s ss>s
second D>i t>i v>i
set_bit aii>a
sha1 s>s
sha256 s>s
sign d>i i>i
signbit d>b
sin d>d
sinh d>d
split ss>l
split_part aaa>a
sqrt d>d
starts_with ss>b
str_split ss>l
str_split_regex ss>l sss>l
strftime Ds>s sD>s st>s ts>s
string_split ss>l
string_split_regex ss>l sss>l
string_to_array ss>l
strip_accents s>s
strlen s>i
strpos ss>i
strptime sl>t ss>t
struct_concat +a>a
struct_contains aa>b
struct_extract ai>a as>a
struct_extract_at ai>a
struct_has aa>b
struct_indexof aa>i
struct_insert a+a>a
struct_keys a>l
struct_pack +a>a
struct_position aa>i
struct_update a+a>a
struct_values a>a
substr si>s sii>s
substring si>s sii>s
substring_grapheme si>s sii>s
subtract DD>i Di>D Dv>t d>d dd>d i>i ii>i tt>v tv>t v>v vv>v
suffix ss>b
tan d>d
tanh d>d
time_bucket vD>D vDD>D vDv>D vt>t vts>t vtt>t vtv>t
timetz_byte_comparable a>i
timezone D>i sD>t st>t t>i v>i
timezone_hour D>i t>i v>i
timezone_minute D>i t>i v>i
to_base iii>s
to_base64 a>s
to_binary i>s s>s
to_centuries i>v
to_days i>v
to_decades i>v
to_hex i>s s>s
to_hours i>v
to_json +a>j
to_microseconds i>v
to_millennia i>v
to_milliseconds d>v
to_minutes i>v
to_months i>v
to_quarters i>v
to_seconds d>v
to_timestamp d>t
to_weeks i>v
to_years i>v
translate sss>s
trim s>s ss>s
trunc d>d di>d i>i ii>i
try_strptime sl>t ss>t
ucase s>s
unbin s>a
unhex s>a
unicode s>i
union_extract as>a
union_tag a>a
union_value +a>a
unpivot_list +a>l
upper s>s
url_decode s>s
url_encode s>s
vertex_extract as>d
week D>i t>i v>i
weekday D>i t>i v>i
weekofyear D>i t>i v>i
xor ii>i
year D>i t>i v>i
yearweek D>i t>i v>i
"""
AGGREGATES = """
any_value a>a d>d
arbitrary a>a d>d
arg_max DD>D Dd>D Di>D Ds>D Dt>D aD>a aa>a aai>l ad>a ai>a as>a at>a dD>d dd>d di>d ds>d dt>d iD>i id>i ii>i is>i it>i sD>s sd>s si>s ss>s st>s tD>t td>t ti>t ts>t tt>t
arg_max_null DD>D Dd>D Di>D Ds>D Dt>D aD>a aa>a ad>a ai>a as>a at>a dD>d dd>d di>d ds>d dt>d iD>i id>i ii>i is>i it>i sD>s sd>s si>s ss>s st>s tD>t td>t ti>t ts>t tt>t
arg_max_nulls_last DD>D Dd>D Di>D Ds>D Dt>D aD>a aa>a aai>l ad>a ai>a as>a at>a dD>d dd>d di>d ds>d dt>d iD>i id>i ii>i is>i it>i sD>s sd>s si>s ss>s st>s tD>t td>t ti>t ts>t tt>t
arg_min DD>D Dd>D Di>D Ds>D Dt>D aD>a aa>a aai>l ad>a ai>a as>a at>a dD>d dd>d di>d ds>d dt>d iD>i id>i ii>i is>i it>i sD>s sd>s si>s ss>s st>s tD>t td>t ti>t ts>t tt>t
arg_min_null DD>D Dd>D Di>D Ds>D Dt>D aD>a aa>a ad>a ai>a as>a at>a dD>d dd>d di>d ds>d dt>d iD>i id>i ii>i is>i it>i sD>s sd>s si>s ss>s st>s tD>t td>t ti>t ts>t tt>t
arg_min_nulls_last DD>D Dd>D Di>D Ds>D Dt>D aD>a aa>a aai>l ad>a ai>a as>a at>a dD>d dd>d di>d ds>d dt>d iD>i id>i ii>i is>i it>i sD>s sd>s si>s ss>s st>s tD>t td>t ti>t ts>t tt>t
argmax DD>D Dd>D Di>D Ds>D Dt>D aD>a aa>a aai>l ad>a ai>a as>a at>a dD>d dd>d di>d ds>d dt>d iD>i id>i ii>i is>i it>i sD>s sd>s si>s ss>s st>s tD>t td>t ti>t ts>t tt>t
argmin DD>D Dd>D Di>D Ds>D Dt>D aD>a aa>a aai>l ad>a ai>a as>a at>a dD>d dd>d di>d ds>d dt>d iD>i id>i ii>i is>i it>i sD>s sd>s si>s ss>s st>s tD>t td>t ti>t ts>t tt>t
array_agg a>l
avg d>d i>d t>t v>v
bit_and i>i
bit_or i>i
bit_xor i>i
bitstring_agg i>a iii>a
bool_and b>b
bool_or b>b
corr dd>d
count >i a>i
count_if b>i
countif b>i
covar_pop dd>d
covar_samp dd>d
decimal_average d>d
entropy a>d
favg d>d
first a>a d>d
fsum d>d
group_concat a>s as>s
histogram a>a al>a
histogram_exact al>a
kahan_sum d>d
kurtosis d>d
kurtosis_pop d>d
last a>a d>d
list a>l
listagg a>s as>s
mad D>v d>d t>v
max a>a ai>l
max_by DD>D Dd>D Di>D Ds>D Dt>D aD>a aa>a aai>l ad>a ai>a as>a at>a dD>d dd>d di>d ds>d dt>d iD>i id>i ii>i is>i it>i sD>s sd>s si>s ss>s st>s tD>t td>t ti>t ts>t tt>t
mean d>d i>d t>t v>v
median d>d t>t
min a>a ai>l
min_by DD>D Dd>D Di>D Ds>D Dt>D aD>a aa>a aai>l ad>a ai>a as>a at>a dD>d dd>d di>d ds>d dt>d iD>i id>i ii>i is>i it>i sD>s sd>s si>s ss>s st>s tD>t td>t ti>t ts>t tt>t
mode a>a
product d>d
quantile a>a ad>a al>a
quantile_cont Dd>D Dl>D dd>d dl>d id>i il>i td>t tl>t
quantile_disc a>a ad>a al>a
regr_avgx dd>d
regr_avgy dd>d
regr_count dd>i
regr_intercept dd>d
regr_r2 dd>d
regr_slope dd>d
regr_sxx dd>d
regr_sxy dd>d
regr_syy dd>d
sem d>d
skewness d>d
stddev d>d
stddev_pop d>d
stddev_samp d>d
string_agg a>s as>s
sum b>i d>d i>i
sumkahan d>d
var_pop d>d
var_samp d>d
variance d>d
"""
