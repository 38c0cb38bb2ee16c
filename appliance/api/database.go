package api

import (
	"fmt"
	"time"
)

const (
	// ReasonDatabaseUnwritable is the reason of a cluster that serves reads while its database refuses writes.
	ReasonDatabaseUnwritable = "DatabaseUnwritable"
	// ConditionWritesLost is true for LostWritesAlertTime after a cluster's database was found to lack writes that it had committed.
	ConditionWritesLost = "WritesLost"
	// LostWritesAlertTime is how long such a loss is an alert.
	LostWritesAlertTime = 24 * time.Hour
)

// LostWritesMessage is the alert for a database that has lost writes.
func LostWritesMessage(database string, noticed time.Time) string {
	return fmt.Sprintf("%s lost its newest writes, as in a failover to an asynchronous replica (noticed at %s): "+
		"repeat the changes from just before then, and make the replication synchronous", database, noticed.UTC().Format(time.RFC3339))
}
