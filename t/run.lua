-- Runs busted under LuaJIT, with the helpers of t/support on the path.
package.path = "t/?.lua;" .. package.path
table.insert(arg, 1, "--output=t/support/reporter.lua")
require("busted.runner")({ standalone = false })
