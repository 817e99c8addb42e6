---@meta resty.ratelimitly.core
-- The API of the Rust module in rust/lua. It is private to this package, and is not installed.

---@class ratelimitly.core
---@field version string
---@field causes table<string, { fault: boolean, lasting: boolean, text: string }>
local core = {}

---An engine and its connection.
---@class ratelimitly.core.Session
---@field index integer
---@field is_embedded boolean
---@field patience number unless embedded: the seconds after which the core must have answered
---@field client userdata for the library: keeps the session open
---@field warnings string[] for the library
---@field started boolean? set by Lua
---@field is_counted boolean? set by Lua, to have it show in the metrics

---@class ratelimitly.core.Scope
---@field name string
---@field asks boolean whether it has a zone or a guard
---@field dry_run boolean
---@field limits_error_pages boolean
---@field slots integer[] the variables that it reads
---@field bucket_slots integer[] those of them that name its buckets and give their sizes
---@field report integer? a tracker

---@class ratelimitly.core.Tracker
---@field upstream boolean whether it needs the time of an upstream
---@field slots integer[]

---What `log` must gather for a request.
---@class ratelimitly.core.Completion
---@field slots integer[] the variables of its final costs
---@field tracker integer absent, like the next, if it has no report
---@field upstreams_before integer

---@class ratelimitly.core.Config
---@field warnings string[]
---@field notes string[]
---@field variables (string|integer)[] names and capture numbers, by slot
---@field trackers ratelimitly.core.Tracker[]
---@field scope_list ratelimitly.core.Scope[]
---@field session ratelimitly.core.Session absent, like all below, if there is no store, and so no rule or report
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
---@field lines ratelimitly.core.Line[]
---@field reserves boolean whether the request now holds a reservation
---@field answered boolean whether it is a real decision
---@field headers_changed boolean whether there is something in `headers`

---For the error log.
---@class ratelimitly.core.Line
---@field cause string
---@field text string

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
---@return number? delay as from `finish`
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
---@param ... any what `timing.measure` returns, if a report is due
---@return boolean queued whether there is something to flush
---@return ratelimitly.core.Line[] unusable absent if all rendered
function ConfigHandle.complete(state, status, ...) end

---@param state string of a request that has ended
---@return boolean held whether it still had a reservation
function ConfigHandle.abandon(state) end

---@return string text of the gradual guards, for Prometheus
function ConfigHandle.metrics() end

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
---@return string? err
function ConfigHandle.reset(scope) end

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
---@param is_counted boolean
---@param takes_final_costs boolean
---@return ratelimitly.core.Prepared?, ratelimitly.core.Problem?
function core.prepare(client, request, is_peek, is_counted, takes_final_costs) end

---@param request userdata
---@param usable boolean whether replies can come back
---@param buckets string[]?
---@param keys ratelimitly.gateway.Keys? what they were made of
---@return integer check
---@return boolean waits
---@return boolean queued whether there is something to flush
function core.begin(request, usable, buckets, keys) end

---@param request userdata
---@param check integer
---@param decision ratelimitly.Decision
---@return string? state if it may be settled
function core.finish(request, check, decision) end

---@param client userdata
---@param state string
---@param costs table<integer, integer>
---@return boolean queued whether there is something to flush
function core.settle(client, state, costs) end

---@param client userdata
---@param request table
---@return true?, ratelimitly.core.Problem?
function core.reset(client, request) end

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

---@param client userdata
---@param tracker table
---@param threshold string of the tracker's guard
---@param ... any what `timing.measure` returns
---@return true?, ratelimitly.core.Problem?
function core.report_upstream(client, tracker, threshold, ...) end

---@param quotas ratelimitly.ResourceQuota[]
---@param is_legacy boolean
---@return table<string, string>
function core.headers(quotas, is_legacy) end

---For the master.
---@param size integer?
---@return string? err
function core.map_memory(size) end

---@param address integer of a shared dict's memory
---@param size integer
---@return string? err
function core.adopt_memory(address, size) end

---@return boolean
function core.has_shared_memory() end

---@param session integer
---@param is_counted boolean
function core.start(session, is_counted) end

---@param scope string
---@param outcome string
---@param cause string?
function core.count_request(scope, outcome, cause) end

---@param zone string
---@param enforced boolean
function core.count_denial(zone, enforced) end

---@param zone string
function core.count_unusable_final_cost(zone) end

---@param worker integer? the ID under which to publish this worker's health first
---@param workers integer
---@return string
function core.metrics(worker, workers) end

---@return string json of the host's busiest buckets
function core.top() end

---@param worker integer?
---@param workers integer
---@return boolean ready
---@return string json
function core.status(worker, workers) end

---@return number seconds on a monotonic clock
function core.clock() end

---@param in_stream boolean
---@return boolean ours false if another Lua VM of this process and subsystem runs a client
function core.is_only_vm(in_stream) end

---Starts the thread and makes a doorbell.
---@return { port: integer, password: string }?, string?
function core.doorbell() end

---Ends this worker's purchases, credit and payments.
---@return boolean done whether no payment of a debt awaits its reply
function core.close() end

---Rings the doorbell.
function core.ring() end

---Sends what is queued, and lists the checks that have become ready.
---@param ready integer[]
---@return integer count
---@return boolean due whether `maintain` is
function core.turn(ready) end

---@param worker integer? the ID under which to publish this worker's health
---@return ratelimitly.core.Notice[]
---@return ratelimitly.core.Line[] problems of host memory
---@return boolean alive whether the thread is
function core.maintain(worker) end

return core
