//go:build linux

package kube

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	apps "k8s.io/api/apps/v1"
	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

func TestWork(t *testing.T) {
	now := time.Date(2030, 1, 1, 12, 0, 30, 0, time.UTC)
	cron := func(spec batch.CronJobSpec, lastRun time.Duration) *batch.CronJob {
		return &batch.CronJob{Spec: spec, Status: batch.CronJobStatus{LastScheduleTime: new(metav1.NewTime(now.Add(-lastRun)))}}
	}
	complete := batch.JobStatus{Conditions: []batch.JobCondition{{Type: batch.JobComplete, Status: core.ConditionTrue}}}
	for name, row := range map[string]struct {
		object  runtime.Object
		pending bool
		next    string
	}{
		"node":           {&core.Node{}, true, ""},
		"deployment":     {&apps.Deployment{}, true, ""},
		"scaled to zero": {&apps.Deployment{Spec: apps.DeploymentSpec{Replicas: new(int32(0))}}, false, ""},
		"job":            {&batch.Job{}, true, ""},
		"finished job":   {&batch.Job{Status: complete}, false, ""},
		"finished pod":   {&core.Pod{Status: core.PodStatus{Phase: core.PodFailed}}, false, ""},
		"cron that ran":  {cron(batch.CronJobSpec{Schedule: "@hourly"}, 30*time.Second), false, "13:00"},
		"cron due":       {cron(batch.CronJobSpec{Schedule: "@hourly"}, time.Hour), true, "12:00"},
		"cron missed":    {cron(batch.CronJobSpec{Schedule: "0 3 * * *"}, 72*time.Hour), false, "03:00"},
		"cron in Tokyo":  {cron(batch.CronJobSpec{Schedule: "0 3 * * *", TimeZone: new("Asia/Tokyo")}, time.Hour), false, "18:00"},
		"cron suspended": {cron(batch.CronJobSpec{Schedule: "@hourly", Suspend: new(true)}, time.Hour), false, ""},
		"cron never":     {cron(batch.CronJobSpec{Schedule: "0 0 31 2 *"}, time.Hour), false, ""},
	} {
		var work Work
		work.add(row.object, now)
		next := ""
		if !work.Next.IsZero() {
			next = work.Next.UTC().Format("15:04")
		}
		if (work.Pending != "") != row.pending || next != row.next {
			t.Errorf("%s: got %q and %q, want %v and %q", name, work.Pending, next, row.pending, row.next)
		}
	}
}

func TestBundleIsWholeAndBound(t *testing.T) {
	bundle, err := MintIdentity("mine")
	if err != nil {
		t.Fatal(err)
	}
	for _, row := range []struct{ old, changed, want string }{
		{"", "", "<nil>"},
		{`"instance":"mine"`, `"instance":"other"`, "belongs to instance other"},
		{`"format":1`, `"format":2`, "format 2"},
		{`"userCA"`, `"gone"`, "lacks user-ca"},
		{`"secretsKey"`, `"gone"`, "lacks the key"},
	} {
		if _, err := ParseIdentity(bytes.Replace(bundle, []byte(row.old), []byte(row.changed), 1), "mine"); !strings.Contains(fmt.Sprint(err), row.want) {
			t.Errorf("with %s: got %v, want %q", row.changed, err, row.want)
		}
	}
}
