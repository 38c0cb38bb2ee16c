package drive

import (
	"encoding/binary"
	"fmt"
	"os"
	"regexp"
	"strconv"

	"golang.org/x/sys/windows"
)

const listHint = `Get-Disk in PowerShell lists the disks, and number 2 is \\.\PhysicalDrive2`

// From winioctl.h.
const (
	getDriveGeometryEx   = 0x000700a0
	getVolumeDiskExtents = 0x00560000
)

func openDevice(path string) (*Drive, error) {
	match := regexp.MustCompile(`(?i)^\\\\\.\\PhysicalDrive(\d{1,4})$`).FindStringSubmatch(path)
	if match == nil {
		if _, err := os.Stat(path); err != nil {
			return nil, err
		}
		return nil, notWholeDisk(path)
	}
	number, _ := strconv.Atoi(match[1]) // the pattern lets only digits through
	if letters := driveLetters(uint32(number)); len(letters) > 0 {
		return nil, mounted(path, letters, fmt.Sprintf("clear it in PowerShell with Clear-Disk -Number %d -RemoveData", number))
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	geometry, err := control(windows.Handle(file.Fd()), getDriveGeometryEx)
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("get the size of %s: %w", path, err)
	}
	return &Drive{File: file, SectorSize: int(binary.LittleEndian.Uint32(geometry[20:])), Size: int64(binary.LittleEndian.Uint64(geometry[24:]))}, nil
}

func control(device windows.Handle, code uint32) ([]byte, error) {
	answer := make([]byte, 4096)
	var length uint32
	return answer, windows.DeviceIoControl(device, code, nil, 0, &answer[0], uint32(len(answer)), &length, nil)
}

// driveLetters returns the volumes that lie on a disk. Windows itself refuses writes into one that has no letter.
func driveLetters(disk uint32) (letters []string) {
	for letter := 'A'; letter <= 'Z'; letter++ {
		name := string(letter) + ":"
		volume, err := windows.CreateFile(windows.StringToUTF16Ptr(`\\.\`+name), 0,
			windows.FILE_SHARE_READ|windows.FILE_SHARE_WRITE, nil, windows.OPEN_EXISTING, 0, 0)
		if err != nil {
			continue
		}
		extents, err := control(volume, getVolumeDiskExtents)
		_ = windows.CloseHandle(volume)
		for i := 0; err == nil && i < int(binary.LittleEndian.Uint32(extents)); i++ {
			if binary.LittleEndian.Uint32(extents[8+24*i:]) == disk {
				letters = append(letters, name)
				break
			}
		}
	}
	return letters
}

// flush has no cache to drop: Windows keeps none for a physical drive.
func (d *Drive) flush() error { return d.Sync() }
