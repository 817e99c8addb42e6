---@meta resty.ratelimitly.core
-- The API of the Rust module in rust/lua. It is private to this package, and is not installed.

---@class ratelimitly.core
---@field version string
---@field causes table<string, { fault: boolean, lasting: boolean, text: string }>
---@field failures string[] the causes for which a request gets no decision
---@field deciders string[] who may make a decision
---@field duration_bounds_us integer[]
---@field finished integer[] where `turn` lists tickets
local core = {}

---@class ratelimitly.core.Connection
---@field patience number the seconds after which the core must have answered
---@field dns_name string? absent with a fixed server
---@field warnings string[]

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

---@class ratelimitly.core.Config
---@field connection ratelimitly.core.Connection absent only if no scope has a rule or a report
---@field bills boolean whether any zone has a final cost
---@field warnings string[]
---@field notes string[]
---@field variables (string|integer)[] names and capture numbers, by slot
---@field trackers ratelimitly.core.Tracker[]
---@field scope_list ratelimitly.core.Scope[]
---@field values table<integer, string> where the core reads variables, by slot
---@field decisions ratelimitly.core.Decision[] an index holds until the next call of the handle
---@field quota table<string, string|false> where the core leaves headers; `false` takes one back

---Many requests share one of these.
---@class ratelimitly.core.Decision
---@field outcome string of the scope
---@field shown string the outcome of the request so far
---@field status integer? present if the request is not to go on
---@field zone string? the zone or guard at fault, in printable ASCII
---@field retry_after string?
---@field tells_wait boolean whether the scope sends `Retry-After`
---@field counted boolean whether the outcome is news for the scope's counter
---@field denials { zone: string, enforced: boolean }[]
---@field failures string[]
---@field lines { cause: string, text: string }[] for the error log
---@field answered boolean whether it is a real decision
---@field headers_changed boolean whether there is something in `quota`
---@field counters string[]? kept here by the metrics module

---The counters are since the previous call.
---@class ratelimitly.core.Health
---@field ready boolean
---@field breaker_open boolean
---@field server_count integer
---@field servers string as `ConfigHandle.start` takes them
---@field decisions table<string, integer> by who made them
---@field durations integer[]
---@field [string] integer

---@class ratelimitly.core.Charge
---@field key string
---@field tokens integer
---@field limit integer
---@field window_ms integer
---@field releases boolean? in a settlement: the request has stood for a token
---@field exhausted_s integer? set by Lua if the count has too few: the seconds until it ends

---What is left for Lua to do about a request's bills.
---@class ratelimitly.core.Settlement
---@field ledger string
---@field charges ratelimitly.core.Charge[] for the counts of `fail local`
---@field unusable { zone: string, text: string }[]

---@class ratelimitly.core.Notice
---@field kind "problem"|"recovered"|"debug"|"closed"
---@field client string
---@field link integer
---@field cause string with a problem or a recovery
---@field text string with a problem, or for debugging

---@class ratelimitly.core.Problem
---@field text string
---@field misuse boolean?

---@class ratelimitly.core.InquiryOwner
---@field free fun(self: ratelimitly.core.InquiryOwner)

---@class ratelimitly.core.ConfigHandle
local ConfigHandle = {}

---@return ratelimitly.core.Config
function ConfigHandle.describe() end

---@param known_servers string
function ConfigHandle.start(known_servers) end

---@return ratelimitly.core.Health? health absent before `start`
function ConfigHandle.health() end

---Renders a scope, and decides unless something must be asked.
---@param ticket integer
---@param ledger string?
---@param scope integer
---@param enforce boolean
---@param upstreams_before integer
---@param usable boolean whether answers can come back
---@return integer? decision absent if the request must wait, and then call `finish`
---@return string? ledger absent with it
---@return boolean queued whether there is something to flush
function ConfigHandle.begin(ticket, ledger, scope, enforce, upstreams_before, usable) end

---@param ticket integer
---@param ledger string?
---@return integer decision
---@return string ledger
---@return number? hold the seconds that a zone's `delay` asks for
function ConfigHandle.finish(ticket, ledger) end

---@param ticket integer
---@param ledger string?
---@return string ledger with a note of what the inquiry has on the wire
function ConfigHandle.lead(ticket, ledger) end

---@param ledger string
---@param scope integer
---@return integer? ticket of a light thread that is asking for one of the scope's items
function ConfigHandle.leader(ledger, scope) end

---@param ledger string?
---@param ticket integer of a leader that was killed
---@return string ledger
function ConfigHandle.forget(ledger, ticket) end

---Begins to read a scope's buckets. Unless one is unusable, call `peeked` afterwards.
---@param ticket integer
---@param scope integer
---@return boolean? waits
---@return string? unusable
function ConfigHandle.peek(ticket, scope) end

---@param ticket integer
---@return ratelimitly.Quota[]?, string?
function ConfigHandle.peeked(ticket) end

---@param ledger string
---@param status integer
---@return integer[]? slots the variables that `settle` reads; absent if there is no bill
function ConfigHandle.billed_slots(ledger, status) end

---@param ledger string
---@param status integer
---@return ratelimitly.core.Settlement
function ConfigHandle.settle(ledger, status) end

---@param ledger string
---@return integer? tracker
---@return integer upstreams_before
function ConfigHandle.due_report(ledger) end

---@param tracker integer
---@return number? seconds the greatest threshold that its guards have had in this worker
function ConfigHandle.threshold(tracker) end

---@param tracker integer
---@param milliseconds number
---@return string? problem
function ConfigHandle.report(tracker, milliseconds) end

---A request that has been read once. `begin` is like a client's `check`, and is followed by `conclude`.
---@class ratelimitly.core.Prepared
---@field decision ratelimitly.Decision for `conclude` to overwrite
---@field begin fun(ticket: integer, buckets: string[], usable: boolean): "conclude"|"flush"|"wait"

---@class ratelimitly.core.ClientHandle
local ClientHandle = {}

---@return ratelimitly.core.Connection
function ClientHandle:describe() end

function ClientHandle:start() end

---@param request table
---@return ratelimitly.core.Prepared?, ratelimitly.core.Problem?
function ClientHandle:prepare(request) end

---@return ratelimitly.core.Health
function ClientHandle:health() end

---@param ticket integer
---@param request table
---@param usable boolean whether answers can come back
---@return "conclude"|"flush"|"wait"|nil step what the caller must do before it calls `decision`
---@return ratelimitly.core.Problem?
function ClientHandle:check(ticket, request, usable) end

---@param ticket integer
---@param request table
---@param usable boolean
---@return "conclude"|"wait"|nil step what the caller must do before it calls `figures`
---@return ratelimitly.core.Problem?
function ClientHandle:peek(ticket, request, usable) end

---@param request table
---@return ratelimitly.core.Charge[] local_charges for the counts of `fail local`; absent with a problem
---@return ratelimitly.core.Problem?
function ClientHandle:charge(request) end

---@param tracker table
---@param milliseconds number
---@return true?, ratelimitly.core.Problem?
function ClientHandle:report(tracker, milliseconds) end

function ClientHandle:close() end

---@param source table|string
---@param prefix string where relative paths start
---@param charge fun(charges: ratelimitly.core.Charge[]) for `fail local`
---@return ratelimitly.core.ConfigHandle?, string
function core.configure(source, prefix, charge) end

---@param settings table
---@param prefix string
---@return ratelimitly.core.ClientHandle?, string
function core.connect(settings, prefix) end

---Opens an inquiry, which holds one request's plan while it is decided.
---@param ticket integer its name in the other calls
---@return ratelimitly.core.InquiryOwner owner the inquiry lasts until this is freed or collected
function core.inquiry(ticket) end

---@param ticket integer of an inquiry that a client began
---@param charge fun(charges: ratelimitly.core.Charge[]) for `fail local`
---@return table own
---@return table inherited together, the fields of a `ratelimitly.Decision`
function core.decision(ticket, charge) end

---@param ticket integer of an inquiry that a prepared request began
---@param charge fun(charges: ratelimitly.core.Charge[])
---@param decision ratelimitly.Decision
---@return boolean allowed
function core.conclude(ticket, charge, decision) end

---@param quotas ratelimitly.ResourceQuota[]
---@param style string
---@return table<string, string>? headers absent if there is no such style
function core.headers(quotas, style) end

---@param duration string
---@return integer? milliseconds absent if it is no duration
function core.milliseconds(duration) end

---Checks a client's settings, whose key may be missing, and a request. It starts nothing.
---@param settings table
---@param request table
---@return string? problem
function core.validate(settings, request) end

---@param ticket integer of an inquiry that a client's `peek` began
---@return table?, string?
function core.figures(ticket) end

---@return number seconds on a monotonic clock
function core.clock() end

---@param in_stream boolean
---@return boolean ours false if another Lua VM of this process and subsystem runs a client
function core.claim(in_stream) end

---Starts the thread and makes a doorbell.
---@return { port: integer, password: string }?, string?
function core.doorbell() end

---Queues what the accounts can still pay, and ends their purchases and credit.
function core.wind_down() end

---Rings the doorbell.
function core.ring() end

---Sends what is queued, and lists in `finished` the inquiries that have their answers.
---@return integer count
---@return boolean chores
function core.turn() end

---@return ratelimitly.core.Notice[]
---@return boolean alive whether the thread is
function core.chores() end

return core
