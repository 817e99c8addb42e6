-- Final costs: what a request turns out to owe, once its response is over.

local fallback = require("resty.ratelimitly.fallback")
local ledgers = require("resty.ratelimitly.ledger")
local log = require("resty.ratelimitly.log")
local metrics = require("resty.ratelimitly.metrics")
local pump = require("resty.ratelimitly.pump")
local variables = require("resty.ratelimitly.variables")

local ngx = ngx

local _M = {}

---@param config ratelimitly.Config
function _M.settle(config)
    local ledger = ledgers.final()
    if not ledger then
        return
    end
    local slots = config.handle.billed_slots(ledger, ngx.status)
    if not slots then
        return
    end

    variables.read(config, slots)
    local settlement = config.handle.settle(ledger, ngx.status)
    ledgers.write(settlement.ledger)
    pump.flush()
    for _, charge in ipairs(settlement.charges) do
        fallback.settle(charge)
    end
    for _, unusable in ipairs(settlement.unusable) do
        metrics.count_unusable_final_cost(unusable.zone)
        log.problem("invalid", unusable.text)
    end
end

return _M
