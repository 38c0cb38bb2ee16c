package api

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// maxProblem bounds a message that may quote a server.
const maxProblem = 1000

// CauseVolumesReplaced is the cause of a restore's ReasonVolumesAtRisk that names the volumes which would go back to the backup.
const CauseVolumesReplaced = "VolumesReplaced"

// CopiedAnnotation is on a cluster that was restored with new keys. It identifies the keys of the backup, whose like may replace it.
const CopiedAnnotation = Group + "/copied-from"

// BackupStatus says how recent a cluster's backups are.
type BackupStatus struct {
	// LastAt is when the last good backup was taken, by a schedule, a command or an upgrade. One that left volumes out does not count.
	// +optional
	LastAt *metav1.Time `json:"lastAt,omitempty"`
	// Schedules has the outcome of each schedule that covers the cluster, by its name.
	// +optional
	Schedules map[string]ScheduleStatus `json:"schedules,omitempty"`
	// Daily is about the backups that stay on the appliance. They have no volumes.
	// +optional
	Daily DailyStatus `json:"daily,omitzero"`
}

// DailyStatus is what the daily backups have done for one cluster.
type DailyStatus struct {
	ScheduleStatus `json:",inline"`
	// Mark tells whether the cluster has changed since.
	// +optional
	Mark string `json:"mark,omitempty"`
}

// ScheduleStatus is what one schedule has done for one cluster.
type ScheduleStatus struct {
	// LastAt is when its last good backup was taken.
	// +optional
	LastAt *metav1.Time `json:"lastAt,omitempty"`
	// Location is the path or the s3:// address of that backup.
	// +optional
	Location string `json:"location,omitempty"`
	// Problem says why its last attempt failed, and is empty if that succeeded.
	// +optional
	Problem string `json:"problem"`
}

// HostLabel returns the label of the cluster's names on the shared port.
func (c *Cluster) HostLabel() string { return cmp.Or(c.Status.FirstInstance, c.Status.Instance) }

// BackupPatch returns a merge patch of the status that records a good backup.
func (c *Cluster) BackupPatch(at time.Time) []byte {
	return c.patchOf(BackupStatus{LastAt: new(metav1.NewTime(at))})
}

// SchedulePatch returns a merge patch of the status that records a schedule's attempt. It has a location if a backup was stored.
func (c *Cluster) SchedulePatch(schedule string, at time.Time, location string, failure error) []byte {
	outcome := outcomeOf(at, location, failure)
	return c.patchOf(BackupStatus{LastAt: outcome.LastAt, Schedules: map[string]ScheduleStatus{schedule: outcome}})
}

// DailyPatch is SchedulePatch for a daily backup.
func (c *Cluster) DailyPatch(at time.Time, location, mark string, failure error) []byte {
	if location == "" {
		mark = ""
	}
	return c.patchOf(BackupStatus{Daily: DailyStatus{outcomeOf(at, location, failure), mark}})
}

func outcomeOf(at time.Time, location string, failure error) ScheduleStatus {
	outcome := ScheduleStatus{Location: location}
	if location != "" {
		outcome.LastAt = new(metav1.NewTime(at))
	}
	if failure != nil {
		text := failure.Error()
		outcome.Problem = strings.ToValidUTF8(text[:min(len(text), maxProblem)], "")
	}
	return outcome
}

// patchOf names the UID, so that the patch misses a cluster that was made again under the same name.
func (c *Cluster) patchOf(status BackupStatus) []byte {
	text, _ := json.Marshal(status) // times and strings always can be
	return fmt.Appendf(nil, `{"metadata":{"uid":%q},"status":{"backups":%s}}`, c.UID, text)
}

func (s BackupStatus) problem() string {
	for _, name := range slices.Sorted(maps.Keys(s.Schedules)) {
		if problem := s.Schedules[name].Problem; problem != "" {
			return "the backup schedule " + name + " fails: " + problem
		}
	}
	if s.Daily.Problem != "" {
		return "its daily backup fails: " + s.Daily.Problem
	}
	return ""
}

// RestoreRequest says what a backup is to become.
//
// +kubebuilder:object:generate=false
type RestoreRequest struct {
	// Owner, if set, must be the backup's.
	Name, Owner string
	// DeleteVolumes allows it to replace the volumes that the backup has, and to destroy those on rented nodes that it does not know.
	DeleteVolumes bool
	// KeepKeys gives a new cluster the backup's keys even under another name.
	KeepKeys bool
	// LocalNodes is for a new cluster. A backup's own number never counts, since whoever had the file may have changed it.
	LocalNodes *int32
}
