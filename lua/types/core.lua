---@meta resty.ratelimitly.core
-- The API of the Rust module in rust/lua. It is private to this package, and is not installed.

---@class ratelimitly.core
---@field version string
---@field results string[] the name of each result that `turn` writes, by code
---@field failures string[] those of the results that are no decision
---@field duration_bounds_us integer[]
local core = {}

---@class ratelimitly.core.Connection
---@field horizon number in seconds
---@field dns_name string? absent with a fixed server
---@field warnings string[]

---@class ratelimitly.core.Scope
---@field name string
---@field utf8_name string
---@field zones integer[]
---@field guards integer[]
---@field slots integer[] the variables that it reads
---@field report integer? a tracker
---@field headers "ietf"|"legacy"|nil
---@field dry_run boolean
---@field status table<"limited"|"shed"|"unavailable", integer>

---@class ratelimitly.core.Config
---@field fail "open"|"close"|"local"
---@field connection ratelimitly.core.Connection absent only if no scope has a rule or a report
---@field warnings string[]
---@field variables (string|integer)[] names and capture numbers, by slot
---@field zone_names string[]
---@field trackers { upstream: boolean, slots: integer[] }[]
---@field scope_list ratelimitly.core.Scope[]

---The counters are since the previous call.
---@class ratelimitly.core.Health
---@field ready boolean
---@field breaker_open boolean
---@field server_count integer
---@field servers string as `Gate:start` takes them
---@field durations integer[]
---@field [string] integer

---@class ratelimitly.core.Charge
---@field item integer
---@field key string
---@field tokens integer
---@field limit integer
---@field window_ms integer

---A cause with a text is a problem, one without has recovered, and a text alone is for debugging.
---@class ratelimitly.core.Notice
---@field cause string?
---@field text string?

---@class ratelimitly.core.Gate
local Gate = {}

---@return ratelimitly.core.Config
function Gate:describe() end

---@param known_servers string
function Gate:start(known_servers) end

---@return ratelimitly.core.Health? health absent before `start`
function Gate:health() end

---Renders a scope and queues its request.
---@param scope integer
---@param values table<integer, string>
---@param settled table<integer, true>? items to leave out
---@param ticket integer?
---@return string? result absent if it was queued; else a failure, "skipped", "invalid" or "denied"
---@return string? detail for the last two
function Gate:submit(scope, values, settled, ticket) end

---@param scope integer
---@param values table<integer, string>
---@param settled table<integer, true>?
---@return ratelimitly.core.Charge[]
function Gate:local_charges(scope, values, settled) end

---@param tracker integer
---@param values table<integer, string>
---@param milliseconds number
---@return string? problem
function Gate:report(tracker, values, milliseconds) end

---@class ratelimitly.core.Client
local Client = {}

---@return ratelimitly.core.Connection
function Client:describe() end

---@param request table
---@param ticket integer
---@return string? result absent if it was queued
---@return boolean misuse
function Client:submit(request, ticket) end

---@param tracker table
---@param milliseconds number
---@return string? problem
---@return boolean misuse
function Client:report(tracker, milliseconds) end

function Client:close() end

---@param source table|string
---@param prefix string where relative paths start
---@return ratelimitly.core.Gate?, string
function core.configure(source, prefix) end

---@param settings table
---@param prefix string
---@return ratelimitly.core.Client?, string
function core.connect(settings, prefix) end

---@return boolean ours false if another Lua VM of this process runs a client
function core.claim() end

---Starts the thread and makes a doorbell.
---@return integer? port
---@return string password or the error
function core.doorbell() end

---Sends what is queued and writes out what is finished: for each request its ticket, its result's
---code, and its `ratelimitly.Figures`, the count of rows first.
---@param finished integer[]
---@return integer length
---@return boolean chores
function core.turn(finished) end

---@return ratelimitly.core.Notice[]
---@return boolean alive whether the thread is
function core.chores() end

return core
