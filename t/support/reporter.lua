-- A busted output handler: a line for each spec, each failure in full, and a closing count.

return function()
    local busted = require("busted")
    local handler = require("busted.outputHandlers.base")()

    busted.subscribe({ "test", "end" }, function(element, _, status)
        print(("%-7s %s"):format(status == "success" and "ok" or status:upper(), handler.getFullName(element)))
        io.stdout:flush()
        return nil, true
    end)

    busted.subscribe({ "suite", "end" }, function()
        for _, list in ipairs({ handler.failures, handler.errors }) do
            for _, fault in ipairs(list) do
                print(("\n%s\n%s"):format(fault.name, fault.message))
            end
        end
        print(("\n%d passed, %d failed"):format(handler.successesCount, #handler.failures + #handler.errors))
        io.stdout:flush()
        return nil, true
    end)

    return handler
end
