//go:build linux

package postgres

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"time"

	embeddedpostgres "github.com/fergusstrange/embedded-postgres"
)

const helperArgument = "--postgres-helper"

// helperOrders travel on the helper's standard input.
type helperOrders struct {
	Prefix         string
	Major          int
	Data           string
	Password       string
	MaxConnections int
	ThenStop       bool
	// Upgrade, if set, has Data made from the old data, and no server left running.
	Upgrade *Upgrade
}

// RunHelper does the helper's work and exits, if that is what args ask for. Otherwise it returns.
//
// embedded-postgres cannot change user and PostgreSQL refuses root, so Start runs this program again,
// confined and as the database's user, to make the call.
func RunHelper(args []string) {
	var err error
	switch {
	case len(args) == 2 && args[1] == helperArgument:
		err = runOrders()
	case len(args) == 3 && args[1] == upgradeArgument:
		err = runUpgrade(args[2])
	default:
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func runOrders() error {
	var orders helperOrders
	if err := json.NewDecoder(os.Stdin).Decode(&orders); err != nil {
		return fmt.Errorf("read the PostgreSQL helper's settings: %w", err)
	}
	if orders.Upgrade != nil {
		return convert(orders)
	}
	server := embeddedpostgres.NewDatabase(embeddedpostgres.DefaultConfig().
		Version(embeddedpostgres.PostgresVersion(strconv.Itoa(orders.Major))).
		BinariesPath(orders.Prefix).
		RuntimePath("/tmp/runtime").
		DataPath(orders.Data).
		Username(superuser).
		Password(orders.Password).
		Locale("C").
		Encoding("UTF8").
		StartTimeout(time.Minute).
		StartParameters(map[string]string{
			"unix_socket_directories":  seenSockets,
			"max_connections":          strconv.Itoa(orders.MaxConnections),
			"fsync":                    "on",
			"synchronous_commit":       "on",
			"max_wal_size":             "256MB", // the default would be a sixth of the smallest disk
			"autovacuum_naptime":       "15min", // it starts a process for every database in that time, and stores vacuum their own
			"jit":                      "off",
			"logging_collector":        "on",
			"log_directory":            seenHome + "/log",
			"log_filename":             "%a.log", // one file for each day of the week
			"log_rotation_size":        "0",
			"log_truncate_on_rotation": "on",
			"log_error_verbosity":      "terse", // details would quote tenants' rows
			"log_min_error_statement":  "panic",
		}))
	if err := server.Start(); err != nil || !orders.ThenStop {
		return err
	}
	return server.Stop()
}
