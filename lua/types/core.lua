---@meta resty.ratelimitly.core
-- The API of the Rust module in rust/lua. It is private to this package, and is not installed.

---@class ratelimitly.core
---@field version string
---@field causes table<string, { fault: boolean, lasting: boolean, text: string }>
---@field failures string[] the causes for which a request gets no decision
---@field deciders string[] who may make a decision
---@field duration_bounds_us integer[]
local core = {}

---An engine and its connection.
---@class ratelimitly.core.Session
---@field index integer
---@field patience number the seconds after which the core must have answered
---@field dns_name string? absent with a fixed server
---@field client userdata for the library: keeps the session open
---@field warnings string[] for the library
---@field started boolean? set by Lua
---@field is_counted boolean? set by Lua, to have it show in the metrics

---@class ratelimitly.core.Scope
---@field name string
---@field utf8_name string
---@field asks boolean whether it has a zone or a guard
---@field dry_run boolean
---@field limits_error_pages boolean
---@field slots integer[] the variables that it reads
---@field bucket_slots integer[] those of them that name its buckets
---@field report integer? a tracker

---@class ratelimitly.core.Tracker
---@field upstream boolean
---@field slots integer[]

---What `log` must gather for a request.
---@class ratelimitly.core.Completion
---@field has_charges boolean
---@field slots integer[] the variables of its final costs
---@field tracker integer absent, like the next, if it has no report
---@field upstreams_before integer

---@class ratelimitly.core.Config
---@field warnings string[]
---@field notes string[]
---@field variables (string|integer)[] names and capture numbers, by slot
---@field trackers ratelimitly.core.Tracker[]
---@field scope_list ratelimitly.core.Scope[]
---@field session ratelimitly.core.Session absent, like all below, if there is no key, and so no rule or report
---@field handle ratelimitly.core.ConfigHandle
---@field values table<integer, string> where the core reads variables, by slot
---@field decisions ratelimitly.core.Decision[] an index holds until the next call of the handle
---@field headers table<string, string|false> where the core leaves quota headers; `false` takes one back
---@field completions ratelimitly.core.Completion[]

---Many requests share one of these.
---@class ratelimitly.core.Decision
---@field outcome string of the scope
---@field shown string the outcome of the request so far
---@field status integer? present if the request is not to go on
---@field zone string? the zone or guard at fault, in printable ASCII
---@field retry_after string?
---@field tells_wait boolean whether the scope sends `Retry-After`
---@field counted boolean whether to count the request for its scope
---@field counter string? its key for that, which the metrics module keeps here
---@field denials { zone: string, enforced: boolean }[]
---@field failures string[]
---@field lines { cause: string, text: string }[] for the error log
---@field answered boolean whether it is a real decision
---@field headers_changed boolean whether there is something in `headers`

---Of one session, and empty until that has been used. The counters are since the previous call.
---@class ratelimitly.core.Health
---@field is_counted boolean
---@field dns_name string?
---@field ready boolean
---@field breaker_open boolean
---@field server_count integer
---@field servers string as `start` takes them
---@field decisions table<string, integer> by who made them
---@field durations integer[]
---@field [string] integer

---@class ratelimitly.core.LocalCharge
---@field key string
---@field tokens integer
---@field limit integer
---@field window_ms integer

---@class ratelimitly.core.Notice
---@field kind "problem"|"recovered"|"debug"|"closed"
---@field client string
---@field connection integer
---@field cause string with a problem or a recovery
---@field text string with a problem, or for debugging

---@class ratelimitly.core.Problem
---@field text string
---@field misuse boolean?

---Each takes the request's state, which is absent while it is empty.
---@class ratelimitly.core.ConfigHandle
local ConfigHandle = {}

---Renders a scope, and decides unless something must be asked.
---@param state string?
---@param scope integer
---@param enforce boolean
---@param upstreams_before integer
---@param usable boolean whether replies can come back
---@return integer? decision absent if the request must wait
---@return string|integer state or else the check to wait for, and to `finish`
---@return boolean queued whether there is something to flush
function ConfigHandle.begin(state, scope, enforce, upstreams_before, usable) end

---@param state string?
---@param check integer
---@param waiter integer? as it was given to `note_asked`
---@return integer decision
---@return string state
---@return number? delay the seconds that a zone's `delay` asks for
function ConfigHandle.finish(state, check, waiter) end

---@param state string?
---@param status integer
---@param tracker integer? for the report
---@param latency_ms number?
---@return { zone: string?, text: string }[] unusable absent if all rendered; a report has no zone
function ConfigHandle.complete(state, status, tracker, latency_ms) end

---@param tracker integer
---@return integer? milliseconds the greatest that its guards have had
function ConfigHandle.threshold_ms(tracker) end

---@param state string?
---@param check integer
---@param waiter integer
---@return string state with a note of what the check has on the wire
function ConfigHandle.note_asked(state, check, waiter) end

---@param state string?
---@param scope integer
---@return integer? waiter of a light thread that is asking for one of the scope's zones or guards
function ConfigHandle.waiter_asking(state, scope) end

---@param state string?
---@param waiter integer of a light thread that was killed
---@return string state
function ConfigHandle.forget(state, waiter) end

---@param scope integer
---@return integer? check
---@return boolean waits
---@return string? unusable present in place of the check
function ConfigHandle.begin_peek(scope) end

---@param check integer
---@return ratelimitly.Quota[]?, string?
function ConfigHandle.finish_peek(check) end

---A request of the library that has been read.
---@class ratelimitly.core.Prepared
---@field request userdata
---@field decision ratelimitly.Decision for `finish` to overwrite
---@field is_peek boolean? set by Lua

---@param source table|string
---@param prefix string where relative paths start
---@return ratelimitly.core.Config?, string
function core.configure(source, prefix) end

---@param settings table
---@param prefix string
---@return ratelimitly.core.Session?, string
function core.connect(settings, prefix) end

---@param client userdata
function core.disconnect(client) end

---Checks a client's settings, whose key may be missing, and a request. It starts nothing.
---@param settings table
---@param request table
---@return string? problem
function core.validate(settings, request) end

---@param client userdata
---@param request table
---@param is_peek boolean
---@param is_counted boolean?
---@return ratelimitly.core.Prepared?, ratelimitly.core.Problem?
function core.prepare(client, request, is_peek, is_counted) end

---@param request userdata
---@param usable boolean whether replies can come back
---@param buckets string[]?
---@return integer check
---@return boolean waits
---@return boolean queued whether there is something to flush
function core.begin(request, usable, buckets) end

---@param request userdata
---@param check integer
---@param decision ratelimitly.Decision
function core.finish(request, check, decision) end

---@param client userdata
---@param request table
---@param admitted_locally table<integer, boolean> by resource, where it is known
---@return true?, ratelimitly.core.Problem?
function core.charge(client, request, admitted_locally) end

---@param client userdata
---@param tracker table
---@param milliseconds number
---@return true?, ratelimitly.core.Problem?
function core.report(client, tracker, milliseconds) end

---@param quotas ratelimitly.ResourceQuota[]
---@param is_legacy boolean
---@return table<string, string>
function core.headers(quotas, is_legacy) end

---@param duration string
---@return integer? milliseconds absent if it is no duration
function core.milliseconds(duration) end

---@param value table
---@return string
function core.json(value) end

---@param module table `resty.ratelimitly.host_counts`
function core.set_host_counts(module) end

---@param session integer
---@param known_servers string
---@param is_counted boolean
function core.start(session, known_servers, is_counted) end

---@return ratelimitly.core.Health[]
function core.health() end

---@return number seconds on a monotonic clock
function core.clock() end

---@param in_stream boolean
---@return boolean ours false if another Lua VM of this process and subsystem runs a client
function core.is_only_vm(in_stream) end

---Starts the thread and makes a doorbell.
---@return { port: integer, password: string }?, string?
function core.doorbell() end

---Queues what the accounts can still pay, and ends their purchases and credit.
function core.close() end

---Rings the doorbell.
function core.ring() end

---Sends what is queued, and lists the checks that have become ready.
---@param ready integer[]
---@return integer count
---@return boolean due whether `maintain` is
function core.turn(ready) end

---@return ratelimitly.core.Notice[]
---@return boolean alive whether the thread is
function core.maintain() end

return core
