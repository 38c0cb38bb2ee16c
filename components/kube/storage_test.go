//go:build linux

package kube

import (
	"strings"
	"testing"

	storage "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestDefaultClass(t *testing.T) {
	// The default of a class is set by a manager, or by nobody.
	class := func(name, provisioner, manager string) storage.StorageClass {
		c := storage.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: name}, Provisioner: provisioner}
		if manager != "" {
			c.Annotations = map[string]string{defaultClass: "true"}
			c.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: manager, FieldsV1: metav1.NewFieldsV1(`{"f:metadata":{"f:annotations":{"f:` + defaultClass + `":{}}}}`)}}
		}
		return c
	}
	local := func(manager string) storage.StorageClass { return class(LocalClass, LocalProvisioner, manager) }
	for name, row := range map[string]struct {
		found []storage.StorageClass
		want  string
	}{
		"a new cluster":                   {nil, "berth* local"},
		"a crash between the two":         {[]storage.StorageClass{class(VolumeClass, VolumeDriver, "berth")}, "local"},
		"an earlier Berth's cluster":      {[]storage.StorageClass{local("berth")}, "berth* demote"},
		"a crash before the demotion":     {[]storage.StorageClass{local("berth"), class(VolumeClass, VolumeDriver, "berth")}, "demote"},
		"the admin chose another":         {[]storage.StorageClass{local("berth"), class("nfs", "nfs", "helm")}, "berth"},
		"the admin chose local":           {[]storage.StorageClass{local("kubectl-patch")}, "berth"},
		"the admin chose none":            {[]storage.StorageClass{local("")}, "berth"},
		"the admin went back to local":    {[]storage.StorageClass{local("kubectl-patch"), class(VolumeClass, VolumeDriver, "berth")}, ""},
		"the admin has a class named so":  {[]storage.StorageClass{local("berth"), class(VolumeClass, "nfs", "helm")}, ""},
		"the admin's own, local is gone ": {[]storage.StorageClass{class("nfs", "nfs", "helm")}, "berth local"},
	} {
		create, demote := planClasses(row.found)
		var got []string
		for _, c := range create {
			got = append(got, c.Name+map[bool]string{true: "*"}[isDefault(*c)])
		}
		if demote {
			got = append(got, "demote")
		}
		if strings.Join(got, " ") != row.want {
			t.Errorf("%s: got %q, want %q", name, got, row.want)
		}
	}
}
