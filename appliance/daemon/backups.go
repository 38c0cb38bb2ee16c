//go:build linux

package daemon

import (
	"errors"
	"io"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup/schedule"
)

// stallLimit is how long a client may leave a backup unread, which holds a turn and room on the disk.
const stallLimit = 2 * time.Minute

func (d *daemon) startBackups(mgr manager.Manager) error {
	return errors.Join(mgr.Add(manager.RunnableFunc(d.clusters.SweepRestores)), mgr.Add(&schedule.Scheduler{
		Appliance: d.stamp.Appliance, State: d.StateDir, Objects: d.objects, Config: d.cfg.Load, BackUp: d.clusters.BackUp, Log: d.Log,
	}))
}

func (d *daemon) backupRoutes(mux *http.ServeMux, cluster string) {
	mux.HandleFunc("GET "+cluster+"/backup", d.getBackup)
	mux.Handle("POST /restores", answer(func(r *http.Request) (*api.Cluster, error) {
		query := r.URL.Query()
		if err := api.CheckName(query.Get("name")); err != nil {
			return nil, apierrors.NewBadRequest(err.Error())
		}
		return d.clusters.Restore(r.Context(), query.Get("name"), query.Get("owner"), query.Get("deleteVolumes") == "true", r.Body)
	}))
}

func (d *daemon) getBackup(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Cache-Control", "no-store")
	body := &download{to: w, control: http.NewResponseController(w)}
	cluster, err := d.clusterOf(r)
	if err == nil {
		err = d.clusters.BackUp(r.Context(), cluster, body)
	}
	switch {
	case err == nil:
	case !body.begun:
		fail(w, err)
	default:
		d.Log.Warn("a backup was broken off", "cluster", keyOf(r).String(), "err", err)
		// This is net/http's way to make a client see that an answer is not whole.
		panic(http.ErrAbortHandler)
	}
}

type download struct {
	to      io.Writer
	control *http.ResponseController
	begun   bool
}

func (d *download) Write(data []byte) (int, error) {
	if err := d.control.SetWriteDeadline(time.Now().Add(stallLimit)); err != nil {
		return 0, err
	}
	d.begun = true
	return d.to.Write(data)
}
