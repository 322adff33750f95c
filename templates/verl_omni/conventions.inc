{# The pieces that rollout and training must write alike. #}
{% set schedule = profile.schedule %}
{% set mu_function = schedule.mu.partition(":")[2] if schedule.mu is string %}

{% macro from_import(reference) %}
from {{ reference.replace(":", " import ") }}
{% endmacro %}

{% macro load_scheduler(variable, class, path) %}
        path = {{ path }}
{% if schedule.shift_key %}
        # The checkpoint's multistep solver has no SDE form: keep only its shift.
        config = {{ class }}.load_config(path, subfolder="scheduler")
        {{ variable }} = {{ class }}(shift=config[{{ schedule.shift_key | py }}])
{%- else %}
        {{ variable }} = {{ class }}.from_pretrained(path, "scheduler")
{%- endif %}
{% endmacro %}

{% macro mu(scheduler, settings) %}
{% if schedule.mu == "line" or mu_function %}
        tokens = {{ settings }}.height * {{ settings }}.width // {{ profile.latents.token_pixels }}**2
{% endif %}
{% if schedule.mu == "line" %}
        config = {{ scheduler }}.config
        low, high = config.base_image_seq_len, config.max_image_seq_len
        slope = (config.max_shift - config.base_shift) / (high - low)
        mu = config.base_shift + slope * (tokens - low)
{%- elif mu_function %}
        mu = {{ mu_function }}(tokens, steps)
{%- else %}
        mu = {{ schedule.mu | py }}
{%- endif %}
{% endmacro %}

{% macro model_timestep(value) %}
{% set scale = " / " ~ profile.timestep.divisor | py if profile.timestep.divisor != 1 else "" %}
{% if profile.timestep.counts_up %}
{{ "(1000 - " ~ value ~ ")" ~ scale if scale else "1000 - " ~ value }}
{%- else %}
{{ value ~ scale }}
{%- endif %}
{% endmacro %}
