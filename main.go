// Berth hosts many Kubernetes control planes on one machine. This one program is the image's init, the daemon
// and the command line.
package main

import (
	"os"
	"runtime/debug"

	"github.com/berth/berth/appliance/cli"
	"github.com/berth/berth/image"
)

// version is set by the linker, except under `go install`.
var version string

func main() {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		version = info.Main.Version
	}
	roles()
	os.Exit(cli.Run(version, append(platformCommands(), image.Command())...))
}
