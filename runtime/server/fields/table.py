"""Every field of a request that infc knows, and what becomes of it. docs/reference/request-fields.md is made from it.

The names are those of OpenAI, Anthropic, vLLM, SGLang, llama.cpp, OpenRouter, Ollama and transformers.
"""

from infc.runtime.server.fields import readers as read
from infc.runtime.server.fields.parser import (
    EVERY_API,
    Api,
    FieldParser,
    FieldSpec,
    Honoured,
    Ignored,
    Refused,
)
from infc.runtime.server.fields.readers import among, direct, flag, limit, number, to, unless_empty, when

_CHAT_APIS, _CHOICE_APIS, _OPENAI_APIS = ~Api.COMPLETIONS, Api.CHAT | Api.COMPLETIONS, ~Api.MESSAGES
_SAMPLERS = "Use temperature, top_k, top_p, min_p and the penalties."
_STATELESS = "This server stores nothing, so send the whole conversation."

# fmt: off
TABLE: tuple[FieldSpec, ...] = (
    # The prompt.
    direct("model", "The base, or an adapter", read.text),
    Honoured("messages", "The conversation", apis=Api.CHAT | Api.MESSAGES),
    Honoured("system", "The system prompt", apis=Api.MESSAGES),
    Honoured("input instructions", "The conversation, and the system prompt", apis=Api.RESPONSES),
    Honoured("prompt", "Text, token ids, or a list of either", apis=Api.COMPLETIONS),
    direct("suffix", "The text after the answer", apis=Api.COMPLETIONS),
    direct("add_special_tokens add_special add_bos_token",
           "Whether a raw text gets its BOS. With messages it must be false."),
    direct("continue_final_message", "Go on with the assistant's last message", apis=_CHAT_APIS),
    direct("add_generation_prompt", "With false, no header of the assistant follows the messages",
           apis=_CHAT_APIS, neutral=(True, False)),
    Honoured("chat_template_kwargs chat_template_args", "Variables for the chat template",
             read.template_variables, apis=_CHAT_APIS),
    Honoured("documents", "For a chat template that reads them. Any other refuses them.",
             unless_empty(lambda documents: {"variables": {"documents": documents}}), apis=_CHAT_APIS),
    direct("truncate_prompt_tokens", "Keep that many tokens. With -1, as many as leave room for the answer.", number),
    direct("truncation_side", "The side that is cut: `left`, or `right`"),
    direct("truncation", "With `auto`, a conversation that is too long loses its oldest messages",
           apis=_CHAT_APIS, neutral=("disabled",)),

    # Tools.
    Honoured("tools tool_choice", "See [tools](chat.md#tools)", apis=_CHAT_APIS, neutral=("auto", "none")),
    Honoured("functions function_call", "The older tools, which the answer's `function_call` goes with",
             apis=Api.CHAT, neutral=("auto", "none")),
    direct("parallel_tool_calls", "With false, one call at most", apis=_CHAT_APIS, neutral=(True, False)),

    # The answer's end.
    direct("max_tokens max_completion_tokens max_output_tokens max_new_tokens max_tokens_to_sample n_predict "
           "num_predict", "With -1 or -2 there is no limit. With 0 the prompt is only cached.", limit),
    Honoured("prompt_cache_options.prewarm", "With true, the prompt is only cached", when(True, max_tokens=0)),
    Honoured("generate", "With false, the prompt is only cached", when(False, max_tokens=0)),
    direct("min_tokens min_new_tokens", "No stop token or stop string comes sooner", number),
    direct("stop stop_sequences stop_strings", "Up to 64 strings", read.stop_strings),
    direct("stop_token_ids", "Tokens that end the answer, beside the model's"),
    direct("include_stop_str_in_output no_stop_trim", "The text keeps what stopped it"),
    direct("ignore_eos", "Go on past the end of the turn"),

    # Sampling.
    direct("n n_cmpl num_return_sequences", "Up to 64 choices", number, apis=_CHOICE_APIS, neutral=(1,)),
    direct("best_of", "It must be 1 or equal `n`, as answers are not ranked", number),
    Honoured("samplers", "It must have llama.cpp's default order or infc's, and infc's is used", read.samplers),
    direct("temperature", "0 is greedy", number),
    Honoured("do_sample", "With false, greedy", when(False, greedy=True)),
    direct("top_k", "0 and -1 are off", number),
    direct("top_p", "1 is off", read.top_p),
    direct("min_p", "0 is off", number),
    direct("seed sampling_seed random_seed", "-1 is random", number),
    direct("repetition_penalty repeat_penalty", "As in transformers, over prompt and answer", number),
    direct("presence_penalty", "As in OpenAI's API, over the answer", number),
    direct("frequency_penalty", "The same, for each time that a token came", number),
    direct("repeat_last_n", "The penalties count only that many last tokens. The default, -1, is all.", limit),
    direct("logit_bias", "An object, or a list of pairs. A token may be a text, and false is -100.", read.biases),
    Honoured("allowed_token_ids", "The only tokens that may come", unless_empty(to("allowed_token_ids"))),
    direct("bad_words", "The token that would complete one cannot come"),

    # Structured output.
    Honoured("response_format text.format output_config.format output_format",
             "`text`, `json_object`, or `json_schema` with its `schema` and `strict`",
             unless_empty(read.response_format)),
    Honoured("json_schema guided_json structured_outputs.json", "A JSON schema", read.schema),
    Honoured("format", "`json`, or a JSON schema", unless_empty(read.ollama_format)),
    Honoured("structured_outputs.json_object", "Any JSON object", when(True, json_object=True)),
    Honoured("regex guided_regex structured_outputs.regex", "A regular expression", read.constraint("regex")),
    Honoured("choice guided_choice structured_outputs.choice", "One of a list of texts", read.constraint("choice")),
    Honoured("grammar guided_grammar ebnf structured_outputs.grammar", "A grammar in GBNF or Lark",
             read.constraint("grammar")),
    direct("whitespace_pattern guided_whitespace_pattern structured_outputs.whitespace_pattern",
           "A regular expression for the spaces in JSON"),
    Honoured("structured_outputs.disable_any_whitespace", "JSON with no spaces", when(True, whitespace_pattern="")),

    # Reasoning.
    Honoured("enable_thinking reasoning.enabled", "Reasoning on or off", to("reasoning", flag), apis=_CHAT_APIS),
    Honoured("thinking.type", "Reasoning is off with `disabled`, and else on",
             among({name: {"reasoning": name != "disabled"}
                    for name in ("enabled", "adaptive", "between_tools", "disabled")}), apis=_CHAT_APIS),
    Honoured("reasoning_effort reasoning.effort reasoning think thinking",
             "`none` or false is off. True, or a level from `minimal` to `max`, is on.",
             unless_empty(read.effort), apis=_CHAT_APIS),
    Honoured("output_config.effort", "The level alone", read.level, apis=_CHAT_APIS),
    direct("reasoning_budget reasoning_budget_tokens thinking_budget thinking_budget_tokens thinking_token_budget "
           "max_thinking_tokens", "The most tokens of reasoning. With -1 there is no limit.", limit,
           apis=_CHAT_APIS, neutral=(-1,)),
    Honoured("thinking.budget_tokens reasoning.max_tokens", "The same, and reasoning is on",
             read.budget_that_switches_on, apis=_CHAT_APIS),
    direct("include_reasoning", "With false, the response leaves the reasoning out", apis=_CHAT_APIS, neutral=(True,)),
    Honoured("reasoning.exclude", "With true, the same", when(True, include_reasoning=False), apis=_CHAT_APIS),
    Honoured("reasoning_format", "With `hidden`, the same. Forms that leave it in the text are refused.",
             among({"auto": {}, "deepseek": {}, "parsed": {}, "hidden": {"include_reasoning": False}}),
             apis=_CHAT_APIS, neutral=("auto", "none")),
    Honoured("preserve_thinking", "Whether the prompt has earlier turns' reasoning, if the template can do both",
             lambda keeps: read.keeps_reasoning(flag(keeps)), apis=_CHAT_APIS),
    Honoured("thinking.clear_thinking", "The opposite",
             lambda clears: read.keeps_reasoning(not flag(clears)), apis=_CHAT_APIS),
    Honoured("reasoning.context", "The same switch, as `all_turns` or `current_turn`",
             among({"auto": {}, "all_turns": read.keeps_reasoning(True), "current_turn": read.keeps_reasoning(False)}),
             apis=_CHAT_APIS),
    Honoured("context_management.edits", "The same switch, as a `clear_thinking` edit. Other edits are refused.",
             read.context_edits, apis=_CHAT_APIS),

    # The response.
    direct("stream", "Server-sent events", flag),
    Honoured("stream_options.include_usage", "A last chunk with the usage", to("include_usage", flag),
             apis=_CHOICE_APIS),
    direct("logprobs", "True, or a number of alternatives", apis=_OPENAI_APIS),
    Honoured("top_logprobs n_probs", "Up to 20 alternatives",
             lambda count: {"top_logprobs": count} if number(count) else {}, apis=_OPENAI_APIS, neutral=(0,)),
    Honoured("include", "`message.output_text.logprobs`. The other values name what no response has.",
             read.included, apis=_OPENAI_APIS),
    direct("echo", "The text starts with the prompt, or with the assistant's final message", flag, apis=_CHOICE_APIS),
    direct("skip_special_tokens", "With false, control tokens are in the text"),
    Honoured("return_token_ids return_prompt_token_ids", "Adds `token_ids` and `prompt_token_ids`",
             when(True, with_token_ids=True), apis=_CHOICE_APIS),
    Honoured("return_tokens_as_token_ids", "Logprobs spell tokens as `token_id:N`", to("tokens_as_ids", flag),
             apis=_OPENAI_APIS),

    # Sharing.
    direct("priority", "Lower numbers go first", number),
    direct("tenant", "Who shares the cache and the time. A server with keys takes it from the key."),
    direct("cache_group", "Tenants that share the cache. It too is the key's, if there is one."),
    direct("cache_salt extra_key", "Only requests with the same one share the cache"),
    Honoured("cache_prompt", "With false, nothing comes from the cache", read.fresh_salt),

    Refused("typical_p typ_p tfs_z", _SAMPLERS, neutral=(1,)),
    Refused("mirostat mirostat_mode top_a xtc_probability dry_multiplier dynatemp_range smoothing_factor "
            "epsilon_cutoff eta_cutoff no_repeat_ngram_size", _SAMPLERS, neutral=(0,)),
    Refused("top_n_sigma adaptive_target", _SAMPLERS, neutral=(-1, 0)),
    Refused("min_keep num_beams use_beam_search", _SAMPLERS, neutral=(0, 1)),
    Refused("logits_processors custom_logit_processor custom_params vllm_xargs watermarking watermark",
            "This server runs no extensions."),
    Refused("stop_regex repetition_detection n_indent t_max_predict_ms", "Use stop or max_tokens.", neutral=(-1, 0)),
    Refused("structural_tag structured_outputs.structural_tag grammar_lazy grammar_triggers",
            "Give tools, or a grammar for the whole answer."),
    Refused("structured_outputs.disable_additional_properties", "Set additionalProperties in the schema."),
    Refused("prompt_logprobs", "Use echo with logprobs in Completions."),
    Refused("logprob_token_ids post_sampling_probs", "Use top_logprobs, which come from the raw logits."),
    Refused("return_hidden_states return_routed_experts", "This server gives only text, tokens and logprobs."),
    Refused("return_prompt_text", "Use /tokenize and /detokenize."),
    Refused("chat_template template generation_prompt raw",
            "Compile with --chat-template, or send a raw prompt to Completions."),
    Refused("input_ids prompt_embeds", "Send text or token ids as the prompt of Completions."),
    Refused("lora lora_path", "Give an adapter's name as model."),
    Refused("separate_reasoning parse_tool_calls", "Reasoning and calls always come apart from the text.",
            neutral=(True,)),
    Refused("reasoning_budget_message output_config.task_budget reasoning.experimental",
            "Use reasoning_budget or max_tokens."),
    Refused("reasoning.mode", "Use reasoning.effort.", neutral=("standard",)),
    Refused("audio modalities images", "Audio and images are neither read nor written.", neutral=(["text"],)),
    Refused("previous_response_id conversation background thread container session_params", _STATELESS),
    Refused("prompt", _STATELESS, apis=Api.RESPONSES),
    Refused("context_management compaction", "Shorten the conversation in the client."),
    Refused("web_search_options mcp_servers plugins multi_agent.enabled",
            "This server runs no tools. Give functions, and run them in the client."),
    Refused("moderation", "This server has no moderation model."),

    Ignored("user safety_identifier metadata client_metadata request_id rid session_id conversation_id "
            "user_profile_id workspace_id", "Labels for a provider's records"),
    Ignored("service_tier speed inference_geo billing_policy access_programs storage_routing provider route models "
            "fallbacks fallback_credit_token server_timeout_minutes resumption background_options betas",
            "A provider's routing, billing and permissions"),
    Ignored("store", "Nothing is stored"),
    Ignored("cache_control prompt_cache_key prompt_cache_retention prompt_cache_options.mode prompt_cache_options.ttl "
            "prompt_cache_options.comparison_response_id diagnostics id_slot n_cache_reuse kv_transfer_params",
            "Every prompt is cached for as long as there is room"),
    Ignored("prediction backend_sampling guided_decoding_backend structured_outputs.disable_fallback keep_alive "
            "num_ctx t_max_prompt_ms", "Hints about speed, and how to load or run a model"),
    Ignored("n_keep num_keep n_discard transforms", "They apply only to a prompt that is too long, which is refused"),
    Ignored("length_penalty early_stopping mirostat_tau mirostat_eta xtc_threshold dry_base dry_allowed_length "
            "dry_penalty_last_n dry_sequence_breakers dynatemp_exponent adaptive_decay max_tool_calls "
            "multi_agent.max_concurrent_subagents image mm_processor_kwargs media_io_kwargs",
            "Settings of what is refused or left out"),
    Ignored("verbosity text.verbosity", "Only OpenAI's own models take it. Ask for a length in the prompt."),
    Ignored("reasoning.summary reasoning.generate_summary thinking.display thinking.block_binding stream_reasoning",
            "The reasoning comes whole, so that a client can send it back"),
    Ignored("stream_options.include_usage", "These always give the usage", apis=~_CHOICE_APIS),
    Ignored("stream_options.include_obfuscation stream_options.continuous_usage_stats stream_interval usage "
            "timings_per_token return_progress return_tokens response_fields verbose spaces_between_special_tokens",
            "How the same answer is presented"),
)
# fmt: on

FIELDS = {api: FieldParser(TABLE, api) for api in EVERY_API}
